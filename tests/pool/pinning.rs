//! Pinned pools on a real GPU.

use std::sync::Arc;

use cupool::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig};
use cupool::{Backing, Buffer, Driver, Error, HostBuffer, Lane, Launch, Limit, MIB, Pool};
use cupool_testkit::fork::in_child;

use crate::{assert_says, limit_of, mib};

/// A device pool and a pinned companion, each with a lane on one stream.
struct Gpu {
    stream: Arc<CudaStream>,
    check_bytes: CudaFunction,
    device_pool: Pool,
    pinned_pool: Pool,
    device: Lane,
    pinned: Lane,
}

impl Gpu {
    fn new() -> Self {
        let context = cupool::context(0).unwrap();
        let module = context.load_module(include_str!("../suite/kernels.ptx").into()).unwrap();
        let stream = context.new_stream().unwrap();
        let device_pool = Pool::device(&context).build().unwrap();
        let pinned_pool = device_pool.companion(Backing::Pinned).build().unwrap();
        Self {
            check_bytes: module.load_function("check_bytes").unwrap(),
            device: device_pool.lane(&stream).unwrap(),
            pinned: pinned_pool.lane(&stream).unwrap(),
            stream,
            device_pool,
            pinned_pool,
        }
    }

    /// Writes a pattern on the host and copies it to the device. Then copies another pattern back.
    fn copy_both_ways(&self, host: &mut HostBuffer<u8>, seed: u64) {
        let mut pattern = vec![0; host.len()];
        let mut random = fastrand::Rng::with_seed(seed);
        let mut device: Buffer<u8> = self.device.alloc(host.len()).unwrap();
        random.fill(&mut pattern);
        host.write().unwrap().copy_from_slice(&pattern);
        device.copy_from(&self.stream, &*host).unwrap();
        assert!(device.to_vec(&self.stream).unwrap() == pattern, "to the device");
        random.fill(&mut pattern);
        device.upload(&self.stream, &pattern).unwrap();
        host.copy_from(&self.stream, &device).unwrap();
        assert!(host.read().unwrap() == pattern, "to the host");
    }

    /// Whether a kernel finds `value` in every byte.
    fn kernel_finds(&self, host: &HostBuffer<u8>, value: u32) -> bool {
        let (mut wrong, count) = (self.device.alloc_zeros::<u32>(1).unwrap(), host.len() as u64);
        let mut launch = Launch::new(&self.stream, &self.check_bytes);
        launch.arg(host.as_view()).arg(&count).arg(&value).arg(&mut wrong);
        // SAFETY: these are the kernel's arguments.
        unsafe { launch.launch(LaunchConfig::for_num_elems(1 << 16)) }.unwrap();
        drop(launch);
        wrong.to_vec(&self.stream).unwrap() == [0]
    }
}

/// Whether a forked child has the page at `address`.
fn is_inherited(address: u64) -> bool {
    // SAFETY: the call writes only the local. The address is rounded to a multiple of any page size.
    in_child(|| assert_eq!(unsafe { libc::mincore((address & !0xFFFF) as _, 1, &mut 0) }, 0)) == 0
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pinned_segments_of_each_kind_copy_both_ways_and_are_given_back() {
    let gpu = Gpu::new();
    for bytes in [mib(1), mib(2), mib(3) + 256, mib(131)] {
        // A fixed pool is one segment of just that size. The second one may get the first's addresses.
        for seed in 0..2 {
            let builder = gpu.device_pool.companion(Backing::Pinned).budget(bytes as u64);
            let pool = builder.fixed().build().unwrap();
            let lane = pool.lane(&gpu.stream).unwrap();
            gpu.copy_both_ways(&mut lane.alloc_host(bytes).unwrap(), seed);
            drop(lane);
            pool.close().unwrap();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_kernel_reads_pinned_memory_at_the_hosts_address() {
    let gpu = Gpu::new();
    let mut host = gpu.pinned.alloc_host::<u8>(mib(9)).unwrap();
    host.write().unwrap().fill(5);
    assert!(gpu.kernel_finds(&host, 5));
    host.write().unwrap()[mib(9) - 1] = 6;
    assert!(!gpu.kernel_finds(&host, 5));
}

#[test]
#[ignore = "needs a GPU that can register host memory"]
fn gpu_the_parents_pinned_memory_stays_right_after_a_fork() {
    let gpu = Gpu::new();
    let mut host = gpu.pinned.alloc_host::<u8>(mib(64)).unwrap();
    gpu.copy_both_ways(&mut host, 1);
    assert!(!is_inherited(host.host_address().unwrap()), "the segment was not registered");
    assert_eq!(in_child(|| assert_eq!(host.read().err(), Some(Error::Forked))), 0);

    // Pages are copied on a write only while a child shares them, so this child lives until it is killed.
    // SAFETY: the child makes only calls that are safe after a fork, and never returns.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(60);
            libc::_exit(0);
        }
        child
    };
    assert!(child > 0);
    gpu.copy_both_ways(&mut host, 2);
    host.write().unwrap().fill(3);
    assert!(gpu.kernel_finds(&host, 3));
    // SAFETY: the process is this test's own child, and has not been waited for.
    unsafe {
        libc::kill(child, libc::SIGKILL);
        assert_eq!(libc::waitpid(child, &mut 0, 0), child);
    }
    gpu.copy_both_ways(&mut host, 3);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pinning_more_than_the_host_has_is_an_error() {
    let gpu = Gpu::new();
    let (free_bytes, total_bytes) = gpu.pinned_pool.driver().memory(Backing::Pinned).unwrap();
    // This also keeps the test from going on where the library cannot see the host's memory.
    assert!(0 < free_bytes && free_bytes <= total_bytes - 64 * MIB);
    let builder = || gpu.device_pool.companion(Backing::Pinned);
    assert_says(builder().budget(total_bytes).fixed().build(), &["free memory"]);
    let lane = builder().budget(4 * total_bytes).build().unwrap().lane(&gpu.stream).unwrap();
    for bytes in [total_bytes, 2 * total_bytes] {
        assert_eq!(limit_of(lane.alloc::<u8>(bytes as usize)), Limit::Device);
    }
    gpu.copy_both_ways(&mut lane.alloc_host(mib(8)).unwrap(), 1);
}
