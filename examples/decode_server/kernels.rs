//! Compiles `kernels.cu`.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaContext, LaunchConfig};
use cudarc::nvrtc::{self, CompileOptions};
use cupool::Cuda;
use cupool::driver::Launcher;

use crate::shape::{self, THREADS};

pub struct Kernels<D: Launcher> {
    pub embed: D::Kernel,
    pub select_rows: D::Kernel,
    pub normalize: D::Kernel,
    pub linear: D::Kernel,
    pub add: D::Kernel,
    pub gate: D::Kernel,
    pub rotate_and_store: D::Kernel,
    pub attend: D::Kernel,
    pub pick: D::Kernel,
}

impl<D: Launcher> Kernels<D> {
    pub fn by_name(find: impl Fn(&str) -> Result<D::Kernel>) -> Result<Self> {
        Ok(Self {
            embed: find("embed")?,
            select_rows: find("select_rows")?,
            normalize: find("normalize")?,
            linear: find("linear")?,
            add: find("add")?,
            gate: find("gate")?,
            rotate_and_store: find("rotate_and_store")?,
            attend: find("attend")?,
            pick: find("pick")?,
        })
    }
}

pub fn compile(context: &Arc<CudaContext>) -> Result<Kernels<Cuda>> {
    let options =
        CompileOptions { arch: Some("compute_80"), options: shape::macros(), ..Default::default() };
    let ptx = nvrtc::compile_ptx_with_opts(include_str!("kernels.cu"), options)?;
    let module = context.load_module(ptx)?;
    Kernels::by_name(|name| Ok(module.load_function(name)?))
}

/// A launch of so many blocks of threads.
pub fn grid(blocks: usize) -> LaunchConfig {
    let (grid_dim, block_dim) = ((blocks as u32, 1, 1), (THREADS as u32, 1, 1));
    LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }
}
