//! A quantised Llama, from a GGUF file.

use std::fs::File;
use std::io::{BufReader, Cursor, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::quantized::gguf_file::{self, Content, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::quantized_llama::ModelWeights;
use fastrand::Rng;

use crate::llama::Generator;
use crate::weights;

/// With no folder it has the shape of TinyLlama 1.1B, in Q4_0.
pub fn load(folder: Option<&Path>, tokens: usize, device: &Device) -> Result<Generator> {
    match folder {
        Some(folder) => {
            read(BufReader::new(File::open(&weights::files(folder, "gguf")?[0])?), tokens, device)
        }
        None => read(Cursor::new(random_file()?), tokens, device),
    }
}

fn read(mut file: impl Read + Seek, tokens: usize, device: &Device) -> Result<Generator> {
    let content = Content::read(&mut file)?;
    let embedding = content.tensor_infos.get("token_embd.weight").context("it has no embedding")?;
    let vocabulary = embedding.shape.dim(0)?;
    let mut model = ModelWeights::from_gguf(content, &mut file, device)?;
    let forward = Box::new(move |ids: &Tensor, position| model.forward(ids, position));
    Ok(Generator { forward, vocabulary, tokens, device: device.clone() })
}

/// Every layer has the same weights, which spares most of the quantising.
fn random_file() -> Result<Vec<u8>> {
    let (width, layers, mut random) = (2048, 22, Rng::with_seed(1));
    let mut matrix = |rows: usize, columns: usize| {
        let values = (0..rows * columns).map(|_| (random.f32() - 0.5) / 16.0).collect();
        QTensor::quantize(
            &Tensor::from_vec(values, (rows, columns), &Device::Cpu)?,
            GgmlDType::Q4_0,
        )
    };
    let (embedding, square, narrow) =
        (matrix(32_000, width)?, matrix(width, width)?, matrix(256, width)?);
    let (up, down) = (matrix(5632, width)?, matrix(width, 5632)?);
    let norm = QTensor::quantize(&Tensor::ones(width, DType::F32, &Device::Cpu)?, GgmlDType::F32)?;
    let layer = [
        ("attn_norm", &norm),
        ("attn_q", &square),
        ("attn_k", &narrow),
        ("attn_v", &narrow),
        ("attn_output", &square),
        ("ffn_norm", &norm),
        ("ffn_gate", &up),
        ("ffn_up", &up),
        ("ffn_down", &down),
    ];
    let in_layer =
        |index| layer.map(|(name, tensor)| (format!("blk.{index}.{name}.weight"), tensor));
    let named: Vec<_> = (0..layers).flat_map(in_layer).collect();
    let mut tensors = vec![("token_embd.weight", &embedding), ("output_norm.weight", &norm)];
    tensors.extend(named.iter().map(|(name, tensor)| (name.as_str(), *tensor)));
    let metadata = [
        ("llama.block_count", &Value::U32(layers)),
        ("llama.embedding_length", &Value::U32(width as u32)),
        ("llama.attention.head_count", &Value::U32(32)),
        ("llama.attention.head_count_kv", &Value::U32(4)),
        ("llama.attention.layer_norm_rms_epsilon", &Value::F32(1e-5)),
        ("llama.rope.dimension_count", &Value::U32(64)),
    ];
    let mut file = Cursor::new(Vec::new());
    gguf_file::write(&mut file, &metadata, &tensors)?;
    Ok(file.into_inner())
}
