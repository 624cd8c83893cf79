//! Llama in bf16, and greedy generation at batch 1.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use fastrand::Rng;
use serde_json::json;

use crate::{Served, Server, ids, weights};

/// Gives the logits after some tokens, which stand at this position. Position 0 begins a request.
type Forward = Box<dyn FnMut(&Tensor, usize) -> candle_core::Result<Tensor>>;

pub struct Generator {
    pub forward: Forward,
    pub vocabulary: usize,
    pub tokens: usize,
    pub device: Device,
}

impl Server for Generator {
    /// Only decoding is timed, from the first token on. Its output is the tokens, and then the last logits.
    fn serve(&mut self, random: &mut Rng) -> Result<Served> {
        let choose = |logits: &Tensor| logits.argmax(D::Minus1)?.to_vec1::<u32>().map(|it| it[0]);
        let length = random.usize(16..=256);
        let prompt = ids(random, (1, length), self.vocabulary, &self.device)?;
        let mut logits = (self.forward)(&prompt, 0)?;
        let mut token = choose(&logits)?;
        let (mut output, start) = (vec![token as f32], Instant::now());
        for position in length..length + self.tokens {
            logits = (self.forward)(&Tensor::new(&[[token]], &self.device)?, position)?;
            token = choose(&logits)?;
            output.push(token as f32);
        }
        let time = start.elapsed();
        output.extend(logits.flatten_all()?.to_vec1::<f32>()?);
        Ok(Served { tokens: self.tokens, time, output })
    }
}

/// With no folder it has the shape of Llama 3.2 1B.
pub fn load(folder: Option<&Path>, tokens: usize, device: &Device) -> Result<Generator> {
    let shape = json!({
        "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256,
        "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "tie_word_embeddings": true,
    });
    let (config, weights) = weights::open(folder, shape, DType::BF16, device)?;
    let config = serde_json::from_value::<LlamaConfig>(config)?.into_config(false);
    let (model, empty) =
        (Llama::load(weights, &config)?, Cache::new(true, DType::BF16, &config, device)?);
    let mut cache = empty.clone();
    let forward = Box::new(move |ids: &Tensor, position| {
        if position == 0 {
            cache = empty.clone();
        }
        model.forward(ids, position, &mut cache)
    });
    Ok(Generator { forward, vocabulary: config.vocab_size, tokens, device: device.clone() })
}
