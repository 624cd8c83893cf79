//! Backings, checking modes and IPC on a real GPU.

use std::process::{Command, Output};
use std::sync::Arc;
use std::time::Duration;

use cupool::cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, result, sys};
use cupool::{Backing, Buffer, Checking, Error, GIB, Imported, IpcHandle, Launch, MIB, Pool};

use crate::{assert_says, mib};

/// Tells a test that it is the other process, and what to work on.
const ROLE: &str = "CUPOOL_TEST_CHILD";

struct Gpu {
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    write_bytes: CudaFunction,
}

impl Gpu {
    fn new() -> Self {
        let context = cupool::context(0).unwrap();
        let module = context.load_module(include_str!("../suite/kernels.ptx").into()).unwrap();
        Self {
            stream: context.new_stream().unwrap(),
            write_bytes: module.load_function("write_bytes").unwrap(),
            context,
        }
    }

    /// A `count` past the buffer's length is the planted bug.
    fn write(&self, buffer: &mut Buffer<u8>, count: u64, value: u32) {
        let mut launch = Launch::new(&self.stream, &self.write_bytes);
        // SAFETY: these are the kernel's arguments. Tests overrun only into their own pool's slack.
        unsafe {
            launch.arg(buffer).arg(&count).arg(&value).launch(LaunchConfig::for_num_elems(4096))
        }
        .unwrap();
    }

    fn free_bytes(&self) -> usize {
        self.context.synchronize().unwrap();
        self.context.mem_get_info().unwrap().0
    }
}

/// Runs one test of this program again, in a new process, behind the `wrapper` command.
fn run_again(wrapper: &[&str], test: &str, role: &str) -> Output {
    let program = std::env::current_exe().unwrap();
    let words: Vec<_> = wrapper.iter().copied().chain([program.to_str().unwrap()]).collect();
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).args(["--ignored", "--exact", test]).env(ROLE, role).output().unwrap()
}

fn use_each_backing(gpu: &Gpu) {
    for backing in [Backing::Virtual, Backing::Plain, Backing::DriverPool, Backing::Pinned] {
        for fixed in [false, true] {
            let builder =
                Pool::device(&gpu.context).backing(backing).budget(32 * MIB).release_threshold(0);
            let pool = if fixed { builder.fixed() } else { builder }.build().unwrap();
            let lane = pool.lane(&gpu.stream).unwrap();
            for (value, bytes) in [(1, 1000), (2, mib(12)), (3, mib(32)), (4, 77)] {
                let mut buffer = lane.alloc_wait::<u8>(bytes, Duration::from_secs(10)).unwrap();
                gpu.write(&mut buffer, bytes as u64, value.into());
                assert!(buffer.to_vec(&gpu.stream).unwrap() == vec![value; bytes], "{backing:?}");
            }
            drop(lane);
            pool.close().unwrap();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_device_and_pinned_backings_hold_data_and_give_their_memory_back() {
    let gpu = Gpu::new();
    use_each_backing(&gpu);
    let before = gpu.free_bytes();
    use_each_backing(&gpu);
    assert_eq!(gpu.free_bytes(), before);
    assert_says(Pool::device(&gpu.context).budget(4096 * GIB).fixed().build(), &["free memory"]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_buffer_grows_in_place_under_queued_work() {
    let gpu = Gpu::new();
    let pool = Pool::device(&gpu.context).budget(64 * MIB).build().unwrap();
    let lane = pool.lane(&gpu.stream).unwrap();
    gpu.write(&mut lane.alloc(mib(64)).unwrap(), 64 * MIB, 0xEE);
    let mut cache = lane.alloc_growable::<u8>(0, mib(64)).unwrap();
    let address = cache.address(&gpu.stream).unwrap();
    for step in 0..64 {
        cache.grow_to(mib(step + 1)).unwrap();
        cache.slice_mut(mib(step)..).unwrap().fill(&gpu.stream, step as u8).unwrap();
    }
    assert_eq!(cache.address(&gpu.stream), Ok(address));
    let bytes = cache.to_vec(&gpu.stream).unwrap();
    assert!((0..).zip(bytes.chunks(mib(1))).all(|(step, chunk)| chunk == vec![step; mib(1)]));
    drop((cache, lane));
    pool.close().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_ipc_export() {
    let gpu = Gpu::new();
    if let Ok(text) = std::env::var(ROLE) {
        let handle = IpcHandle(std::array::from_fn(|byte| {
            u8::from_str_radix(&text[2 * byte..][..2], 16).unwrap()
        }));
        // SAFETY: the exporter keeps the buffer, and waits for this process.
        let mut imported = unsafe { Imported::<u32>::open(&gpu.stream, &handle) }.unwrap();
        assert_eq!(gpu.stream.clone_dtoh(&imported).unwrap(), [1, 2, 3]);
        return gpu.stream.memcpy_htod(&[4, 5, 6], &mut imported).unwrap();
    }
    let pool = Pool::device(&gpu.context).budget(16 * MIB).build().unwrap();
    let lane = pool.lane(&gpu.stream).unwrap();
    assert_says(lane.alloc::<u32>(3).unwrap().export(), &["`Lane::alloc_exportable`"]);
    let mut buffer = lane.alloc_exportable::<u32>(3).unwrap();
    buffer.upload(&gpu.stream, &[1, 2, 3]).unwrap();
    gpu.stream.synchronize().unwrap();
    let text: String = buffer.export().unwrap().0.map(|byte| format!("{byte:02x}")).concat();
    let output = run_again(&[], "gpu::gpu_ipc_export", &text);
    assert!(output.status.success(), "{output:?}");
    assert_eq!(buffer.to_vec(&gpu.stream).unwrap(), [4, 5, 6]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_guards_catch_a_kernel_and_a_stale_address_reads_poison() {
    let gpu = Gpu::new();
    let pool =
        Pool::device(&gpu.context).budget(16 * MIB).checking(Checking::Guards).build().unwrap();
    let lane = pool.lane(&gpu.stream).unwrap();
    for count in [1000, 1001] {
        let mut buffer = lane.alloc::<u8>(1000).unwrap();
        gpu.write(&mut buffer, count, 7);
        let stale = buffer.address(&gpu.stream).unwrap();
        drop(buffer);
        gpu.stream.synchronize().unwrap();
        match pool.reclaim() {
            Err(Error::Overrun { offset: 1000, .. }) => assert_eq!(count, 1001),
            result => assert_eq!((result, count), (Ok(()), 1000)),
        }
        let mut bytes = [0u8; 1000];
        // SAFETY: the pool still has the address mapped. Reading it is the planted bug.
        unsafe { result::memcpy_dtoh_sync(&mut bytes, stale) }.unwrap();
        assert_eq!(bytes, [Checking::POISON; 1000]);
    }
}

#[test]
#[ignore = "needs a GPU, and compute-sanitizer on the path"]
fn gpu_compute_sanitizer_is_clean_and_sees_a_pass_through_overrun() {
    if let Ok(role) = std::env::var(ROLE) {
        let gpu = Gpu::new();
        if role == "clean" {
            return use_each_backing(&gpu);
        }
        let pool = Pool::device(&gpu.context).checking(Checking::PassThrough).build().unwrap();
        let mut buffer = pool.lane(&gpu.stream).unwrap().alloc::<u8>(1000).unwrap();
        return gpu.write(&mut buffer, 1001, 7);
    }
    let sanitize = |role| {
        let test = "gpu::gpu_compute_sanitizer_is_clean_and_sees_a_pass_through_overrun";
        let output = run_again(&["compute-sanitizer", "--leak-check", "full"], test, role);
        String::from_utf8_lossy(&output.stdout).into_owned()
    };
    let clean = sanitize("clean");
    assert!(clean.contains("1 passed") && clean.contains("ERROR SUMMARY: 0 errors"), "{clean}");
    let overrun = sanitize("overrun");
    assert!(overrun.contains("Invalid __global__ write of size 1"), "{overrun}");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_an_engines_step_is_the_simulated_one() {
    let gpu = Gpu::new();
    let lane = |pool: cupool::Builder<_>| pool.build().unwrap().lane(&gpu.stream).unwrap();
    let device = lane(Pool::device(&gpu.context));
    let host = lane(device.pool().companion(Backing::Pinned));
    assert_eq!(
        crate::tensors::engine_step(&device, &host, &gpu.write_bytes).unwrap(),
        [1, 7, 7, 5]
    );

    // Only a cooperative launch needs all its blocks to be resident at once.
    let config =
        LaunchConfig { grid_dim: (1 << 20, 1, 1), block_dim: (32, 1, 1), shared_mem_bytes: 0 };
    let mut x = device.alloc::<u8>(1).unwrap();
    let mut launch = Launch::new(&gpu.stream, &gpu.write_bytes);
    launch.arg(&mut x).arg(&1_u64).arg(&0_u32);
    // SAFETY: these are the kernel's arguments.
    let (plain, cooperative) =
        unsafe { (launch.launch(config), launch.launch_cooperative(config)) };
    assert_eq!(plain, Ok(()));
    assert_says(cooperative, &["cuLaunchCooperativeKernel"]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_launch_takes_cudarcs_slices_and_keeps_their_order() {
    const BYTES: usize = mib(256);
    let (gpu, config) = (Gpu::new(), LaunchConfig::for_num_elems(1024));
    let (side, count) = (gpu.context.new_stream().unwrap(), BYTES as u64 - 1);
    let mut slice = gpu.stream.alloc_zeros::<u8>(BYTES).unwrap();
    // SAFETY: these are the kernel's arguments. With so few threads it runs for a long time.
    unsafe {
        Launch::new(&side, &gpu.write_bytes)
            .arg(&mut slice)
            .arg(&count)
            .arg(&1_u32)
            .launch(config)
            .unwrap();
        let mut tail = slice.slice_mut(BYTES - 2..);
        Launch::new(&gpu.stream, &gpu.write_bytes)
            .arg(&mut tail)
            .arg(&1_u64)
            .arg(&2_u32)
            .launch(config)
            .unwrap();
    }
    side.synchronize().unwrap();
    assert_eq!(gpu.stream.clone_dtoh(&slice.slice(BYTES - 3..)).unwrap(), [1, 2, 0]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pages_can_be_registered_for_rdma_and_exported_on_request() {
    let gpu = Gpu::new();
    let has_rdma = gpu.context.attribute(
        sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    );
    println!("RDMA with virtual memory: {has_rdma:?}");
    for is_shareable in [false, true] {
        let builder = Pool::device(&gpu.context).budget(64 * MIB);
        let parent = if is_shareable { builder.shareable() } else { builder }.build().unwrap();
        let pool = parent.child("child", 32 * MIB).build().unwrap();
        let x = pool.lane(&gpu.stream).unwrap().alloc::<u8>(mib(2)).unwrap();
        pool.sleep(None).and_then(|_| pool.wake()).unwrap();
        let (address, mut capable, mut page, mut file) =
            (x.address(&gpu.stream).unwrap(), 0_i32, 0, -1_i32);
        // SAFETY: the address is mapped, each call writes only its local, and the page is released again.
        let exported = unsafe {
            let attribute =
                sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
            sys::cuPointerGetAttribute((&raw mut capable).cast(), attribute, address)
                .result()
                .unwrap();
            sys::cuMemRetainAllocationHandle(&mut page, address as _).result().unwrap();
            let kind = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
            let exported = sys::cuMemExportToShareableHandle((&raw mut file).cast(), page, kind, 0);
            sys::cuMemRelease(page).result().unwrap();
            exported.result().is_ok()
        };
        assert_eq!((Ok(capable), exported, file >= 0), (has_rdma, is_shareable, is_shareable));
    }
    let fixed = Pool::device(&gpu.context).budget(64 * MIB).fixed().build().unwrap();
    assert_says(fixed.child("child", MIB).shareable().build(), &["build the parent"]);
}
