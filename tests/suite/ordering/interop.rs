//! cudarc's copies, memset and cuBLAS on our buffers. These need a GPU.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::sys::cublasSetWorkspace_v2;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::sys::CUresult;
use cudarc::driver::{DevicePtr, DriverError, ValidAsZeroBits, result};
use cupool::Plain;
use cupool::half::{bf16, f16};
use cupool::sim::CaptureMode;

use crate::memory::host::pinned;
use crate::rig::gpu::{self, Gpu};
use crate::rig::{MIB, Rig};

fn copies<T: Plain + ValidAsZeroBits + Copy + PartialEq + Debug>(rig: &Gpu, from: fn(f32) -> T) {
    let (lane, stream) = rig.lane(&rig.pool(2 * MIB));
    let (mut x, mut y) = (lane.alloc::<T>(6).unwrap(), lane.alloc::<T>(6).unwrap());
    stream.memcpy_htod(&[1., 2., 3., 4., 5., 6.].map(from), &mut x).unwrap();
    stream.memcpy_dtod(&x, &mut y).unwrap();
    stream.memset_zeros(&mut y.slice_mut(1..3).unwrap()).unwrap();
    stream.memcpy_dtod(&x.slice(..2).unwrap(), &mut y.slice_mut(4..).unwrap()).unwrap();
    assert_eq!(stream.clone_dtoh(&y).unwrap(), [1., 0., 0., 4., 1., 2.].map(from));

    let mut theirs = stream.alloc_zeros::<T>(3).unwrap();
    stream.memcpy_dtod(&x.slice(3..).unwrap(), &mut theirs).unwrap();
    stream.memcpy_dtod(&theirs, &mut x.slice_mut(..3).unwrap()).unwrap();
    let mut staging = pinned(rig, MIB).lane(&stream).unwrap().alloc_host::<T>(6).unwrap();
    stream.memcpy_dtoh(&x, &mut staging).unwrap();
    assert_eq!(staging.read().unwrap(), [4., 5., 6., 4., 5., 6.].map(from));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_cudarc_copies_and_memset() {
    gpu::run(|rig| {
        copies(rig, f32::from);
        copies(rig, f16::from_f32);
        copies(rig, bf16::from_f32);
    });
}

/// Multiplies two views of one buffer, on another stream than the one that fills it.
fn gemm<T: Plain + ValidAsZeroBits + Copy + PartialEq + Debug>(rig: &Gpu, from: fn(f32) -> T)
where
    CudaBlas: Gemm<T>,
{
    const N: usize = 16;
    let pool = rig.pool(2 * MIB);
    let ((lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let blas = CudaBlas::new(b.clone()).unwrap();
    // Small integers, whose sums of products every type holds exactly.
    let values: Vec<_> = (0..2 * N * N).map(|index| (index % 7 % 3) as f32).collect();
    let mut factors = lane.alloc::<T>(2 * N * N).unwrap();
    factors.upload(&a, &values.iter().copied().map(from).collect::<Vec<_>>()).unwrap();
    let mut product = lane.alloc_zeros::<T>(N * N).unwrap();
    let (left, right) = (factors.slice(..N * N).unwrap(), factors.slice(N * N..).unwrap());
    let (n, transa, transb, alpha, beta) = (N as i32, CUBLAS_OP_N, CUBLAS_OP_N, from(1.), from(1.));
    let config = GemmConfig { transa, transb, m: n, n, k: n, alpha, lda: n, ldb: n, beta, ldc: n };
    // SAFETY: all three matrices have N by N elements.
    unsafe { blas.gemm(config, &left, &right, &mut product) }.unwrap();
    let term =
        |index: usize, k: usize| values[k * N + index % N] * values[N * N + index / N * N + k];
    let expected = (0..N * N).map(|index| from((0..N).map(|k| term(index, k)).sum()));
    assert_eq!(product.to_vec(&a).unwrap(), expected.collect::<Vec<_>>());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_cublas_gemm() {
    gpu::run(|rig| {
        gemm(rig, f32::from);
        gemm(rig, f16::from_f32);
        gemm(rig, bf16::from_f32);
    });
}

/// For long and thin products cuBLAS splits the sum, and may then clear a workspace with a memset.
#[test]
#[ignore = "needs a GPU"]
fn gpu_a_lanes_capture_takes_cublas_with_and_without_a_workspace() {
    const SHAPES: [[i32; 3]; 5] =
        [[16, 16, 16], [1, 4096, 2048], [16, 16, 2048], [128, 128, 2048], [2048, 2048, 2048]];
    gpu::run(|rig| {
        let (mut lane, stream) = rig.lane(&rig.pool(256 * MIB));
        let (transa, transb, alpha, beta) = (CUBLAS_OP_N, CUBLAS_OP_N, f16::ONE, f16::ZERO);
        let mut ones = lane.alloc::<f16>(4096 * 2048).unwrap();
        ones.upload(&stream, &vec![f16::ONE; ones.len()]).unwrap();
        for mut workspace in [None, Some(lane.alloc::<u8>(32 * MIB).unwrap())] {
            let blas = CudaBlas::new(stream.clone()).unwrap();
            for [m, n, k] in SHAPES {
                let config =
                    GemmConfig { transa, transb, m, n, k, alpha, lda: m, ldb: k, beta, ldc: m };
                let mut product = lane.alloc::<f16>((m * n) as usize).unwrap();
                // SAFETY: the buffers are large enough, and the graph holds the workspace.
                let mut multiply = || unsafe {
                    if let Some(workspace) = &mut workspace {
                        let address = workspace.address_mut(&stream)?;
                        cublasSetWorkspace_v2(*blas.handle(), address as _, 32 * MIB).result()?;
                    }
                    anyhow::Ok(blas.gemm(config, &ones, &ones, &mut product)?)
                };
                multiply().unwrap();
                let (graph, ()) = lane.capture(|_| multiply()).unwrap();
                product.zero(&stream).and_then(|()| graph.launch(&stream)).unwrap();
                let sum = f16::from_f32(k as f32);
                assert!(product.to_vec(&stream).unwrap().iter().all(|&it| it == sum));
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_staging_buffer_recycled_with_cudarcs_tracking_on_and_off() {
    gpu::run(|rig| {
        let (device, stream) = rig.lane(&rig.pool(2 * MIB));
        let host = pinned(rig, 2 * MIB).lane(&stream).unwrap();
        let mut x = device.alloc::<u8>(MIB).unwrap();
        for (value, tracks) in [(1, false), (2, true)] {
            // SAFETY: none of cudarc's own slices exists.
            unsafe {
                match tracks {
                    true => rig.context.enable_event_tracking(),
                    false => rig.context.disable_event_tracking(),
                }
            }
            let mut staging = host.alloc_host(MIB).unwrap();
            rig.host_write(&mut staging, value);
            let gate = rig.hold(&stream);
            stream.memcpy_htod(&staging, &mut x).unwrap();
            drop(staging);
            rig.host_write(&mut host.alloc_host(MIB).unwrap(), 9);
            rig.open(gate);
            rig.check(&stream, x.as_view(), value);
            rig.finish(&stream);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_cudarc_and_kernels_on_a_side_stream_with_and_without_a_lane() {
    gpu::run(|rig| {
        let (pool, results) = (rig.pool(2 * MIB), rig.pool(2 * MIB));
        let ((lane, _), (side, b)) = (rig.lane(&pool), rig.lane(&results));
        let mut copy = side.alloc::<u8>(2 * MIB).unwrap();
        let mut _known = None;
        for value in [1, 3] {
            let x = rig.filled(&lane, 2 * MIB, value);
            rig.open_soon(rig.hold(&b));
            b.memcpy_dtod(&x, &mut copy).unwrap();
            drop(x);
            let y = rig.filled(&lane, 2 * MIB, value + 1);
            rig.open_soon(rig.hold(&b));
            rig.check(&b, y.as_view(), value + 1);
            drop(y);
            rig.filled(&lane, 2 * MIB, 0);
            rig.check(&b, copy.as_view(), value);
            _known = Some(pool.lane(&b).unwrap());
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_waiting_for_a_kernel_on_a_stream_with_no_lane_spares_a_capture() {
    gpu::run(|rig| {
        let ((lane, _), capturing, stranger) =
            (rig.lane(&rig.pool(2 * MIB)), rig.stream(), rig.stream());
        let x = rig.filled(&lane, MIB, 1);
        rig.capture(&capturing, || rig.check(&stranger, x.as_view(), 1));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_cudarcs_hook_works_beside_a_capture_and_panics_where_it_must_refuse() {
    gpu::run(|rig| {
        let pool = rig.pool(16 * MIB);
        let ((lane, a), (side, b)) = (rig.lane(&pool), rig.lane(&pool));
        let (weights, mut copy) = (rig.filled(&lane, MIB, 1), side.alloc::<u8>(MIB).unwrap());
        let mut staging = pinned(rig, MIB).lane(&b).unwrap().alloc_host::<u8>(MIB).unwrap();
        let (_graph, mut on_scratch) = rig.capture_in(CaptureMode::ThreadLocal, &a, || {
            b.memcpy_dtod(&weights, &mut copy).unwrap();
            b.memcpy_dtoh(&weights, &mut staging).unwrap();
            drop(rig.filled(&lane, MIB, 2));
            lane.alloc::<u8>(MIB).unwrap()
        });
        rig.check(&b, copy.as_view(), 1);
        assert_eq!(staging.read().unwrap(), [1; MIB]);

        let cause_of = |call: &mut dyn FnMut()| {
            *catch_unwind(AssertUnwindSafe(call)).unwrap_err().downcast::<String>().unwrap()
        };
        assert!(cause_of(&mut || _ = a.memset_zeros(&mut on_scratch)).contains("scratch"));
        let stranger = rig.stream();
        rig.context.record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN)));
        assert!(cause_of(&mut || _ = weights.device_ptr(&stranger)).contains("earlier call"));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_lanes_capture_may_allocate_from_the_driver() {
    gpu::run(|rig| {
        let (mut lane, stream) = rig.lane(&rig.pool(2 * MIB));
        let mut x = rig.filled(&lane, 256, 1);
        let body = |_: &mut _| {
            // SAFETY: the temporary has these bytes, and is freed in the stream's order.
            unsafe {
                let temporary = result::malloc_async(stream.cu_stream(), 256)?;
                result::memset_d8_async(temporary, 7, 256, stream.cu_stream())?;
                result::memcpy_dtod_async(
                    x.address_mut(&stream)?,
                    temporary,
                    256,
                    stream.cu_stream(),
                )?;
                anyhow::Ok(result::free_async(temporary, stream.cu_stream())?)
            }
        };
        let (graph, ()) = lane.capture(body).unwrap();
        (0..2).for_each(|_| graph.launch(&stream).unwrap());
        assert_eq!(x.to_vec(&stream).unwrap(), [7; 256]);
    });
}
