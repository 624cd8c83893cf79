//! A BERT embedding server, whose batches vary in size and length.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::bert::{BertModel, Config};
use fastrand::Rng;
use serde_json::json;

use crate::{Served, Server, ids, weights};

pub struct Bert {
    model: BertModel,
    pub config: Config,
}

impl Bert {
    /// With no folder it has the shape of all-MiniLM-L6-v2.
    pub fn load(folder: Option<&Path>, device: &Device) -> Result<Self> {
        let shape = json!({
            "hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6,
            "num_attention_heads": 12, "vocab_size": 30_522, "type_vocab_size": 2,
            "max_position_embeddings": 512, "hidden_act": "gelu", "hidden_dropout_prob": 0.0,
            "initializer_range": 0.02, "layer_norm_eps": 1e-12, "pad_token_id": 0,
        });
        let (config, weights) = weights::open(folder, shape, DType::F32, device)?;
        let config = serde_json::from_value(config)?;
        Ok(Self { model: BertModel::load(weights, &config)?, config })
    }

    /// One vector for each text of a batch.
    pub fn embed(&self, ids: &Tensor) -> candle_core::Result<Tensor> {
        self.model.forward(ids, &ids.zeros_like()?, None)?.mean(1)
    }
}

impl Server for Bert {
    fn serve(&mut self, random: &mut Rng) -> Result<Served> {
        // Most texts are short, and a few fill the model.
        let length = 2f32.powf(3.0 + 6.0 * random.f32()) as usize;
        let shape = (random.usize(1..=32), length.min(self.config.max_position_embeddings));
        let start = Instant::now();
        let ids = ids(random, shape, self.config.vocab_size, &self.model.device)?;
        let output = self.embed(&ids)?.flatten_all()?.to_vec1()?;
        Ok(Served { tokens: ids.elem_count(), time: start.elapsed(), output })
    }
}
