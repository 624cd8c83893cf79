//! A model's configuration and weights: from a folder, or made up.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use serde_json::Value;

/// The files of a folder that have this extension, in order.
pub fn files(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().with_context(|| format!("cannot read {folder:?}"))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|it| it == extension));
    paths.sort();
    ensure!(!paths.is_empty(), "{folder:?} has no .{extension} file");
    Ok(paths)
}

/// The folder's, or else `config` and random weights.
pub fn open(
    folder: Option<&Path>,
    config: Value,
    dtype: DType,
    device: &Device,
) -> Result<(Value, VarBuilder<'static>)> {
    let Some(folder) = folder else {
        device.set_seed(1)?;
        return Ok((config, VarBuilder::from_backend(Box::new(Random), dtype, device.clone())));
    };
    let path = folder.join("config.json");
    let read = || Ok::<_, anyhow::Error>(serde_json::from_slice(&std::fs::read(&path)?)?);
    let config = read().with_context(|| format!("cannot read {path:?}"))?;
    // SAFETY: the files are not changed while the program runs.
    let weights = unsafe {
        VarBuilder::from_mmaped_safetensors(&files(folder, "safetensors")?, dtype, device)?
    };
    Ok((config, weights))
}

struct Random;

impl SimpleBackend for Random {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let mean = if name.to_lowercase().ends_with("norm.weight") { 1f32 } else { 0.0 };
        Tensor::randn(mean, 0.02, shape, device)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("{name} cannot be made up without its shape")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        name.ends_with(".weight") || name.ends_with(".bias")
    }
}
