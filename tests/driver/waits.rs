//! The wait for the device, on drivers whose frees wait and on those whose frees do not.

use std::ffi::c_void;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cupool::cudarc::driver::sys::{self, CUresult};
use cupool::cudarc::driver::{CudaStream, result};
use cupool::driver::{DriverResult, entered};
use cupool::{Cuda, Driver};

use crate::Device;
use crate::fake::Fake;

scenarios! {
    fake: the_wait_covers_all_work_whichever_frees_wait,
        a_slow_free_is_not_taken_for_one_that_waits,
        a_free_that_cannot_be_checked_is_not_trusted,
        pinned_memory_spares_a_capture_if_only_its_free_waits,
        the_last_resort_reports_the_capture_that_it_spoils,
        a_family_checks_once_and_only_in_a_wait;
    both: the_first_wait_and_later_ones_spare_a_capture;
}

/// A new stream, with work queued that takes far longer than the library's check.
fn busy_stream(device: &Device) -> Arc<CudaStream> {
    unsafe extern "C" fn linger(_: *mut c_void) {
        thread::sleep(Duration::from_millis(200));
    }
    let stream = device.context.new_stream().unwrap();
    // SAFETY: the function takes no data and calls no CUDA.
    unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(linger), std::ptr::null_mut()) }
        .result()
        .unwrap();
    stream
}

fn is_idle(driver: &Cuda, stream: &CudaStream) -> bool {
    // SAFETY: the stream is borrowed.
    let query = || Ok(unsafe { sys::cuStreamQuery(stream.cu_stream()) });
    entered(driver, query) == Ok(CUresult::CUDA_SUCCESS)
}

fn wait(driver: &Cuda) -> DriverResult {
    entered(driver, || driver.synchronize_device())
}

#[track_caller]
fn assert_waits(device: &Device, driver: &Cuda) {
    let stream = busy_stream(device);
    wait(driver).unwrap();
    assert!(is_idle(driver, &stream));
}

#[track_caller]
fn assert_waits_beside_a_capture(device: &Device, driver: &Cuda) {
    let stream = busy_stream(device);
    let graph = device.capture(|| {
        thread::scope(|scope| scope.spawn(|| wait(driver)).join().unwrap()).unwrap();
    });
    assert!(graph.is_some() && is_idle(driver, &stream));
}

fn the_first_wait_and_later_ones_spare_a_capture(device: &Device) {
    let driver = Cuda::new(&device.context).unwrap();
    (0..2).for_each(|_| assert_waits_beside_a_capture(device, &driver));
}

/// The wait then has only pinned memory to free, and the check must make do without device memory.
#[test]
#[ignore = "needs a GPU that nothing else uses"]
fn gpu_the_first_wait_on_a_full_card_spares_a_capture() {
    let device = Device::open();
    let (driver, stream) = (Cuda::new(&device.context).unwrap(), busy_stream(&device));
    let mut taken = Vec::new();
    for bytes in (8..38).rev().map(|power| 1 << power) {
        // SAFETY: nothing uses the memory.
        taken.extend(std::iter::from_fn(|| unsafe { result::malloc_sync(bytes) }.ok()));
    }
    let mut waited = None;
    let graph = device.capture(|| {
        waited = Some(wait(&driver));
        // SAFETY: as above.
        let free = |&address| unsafe { result::free_sync(address) }.unwrap();
        let is_idle = is_idle(&driver, &stream);
        entered(&driver, || Ok(taken.iter().map(free).count())).unwrap();
        assert!(is_idle);
    });
    assert_eq!((waited, graph.is_some()), (Some(Ok(())), true));
}

fn the_wait_covers_all_work_whichever_frees_wait(device: &Device, fake: &Fake) {
    let quirks = ["free_returns", "host_free_returns", "card_is_full", "host_is_full"];
    // The last four cases would have no memory to free at all.
    for case in 0..12 {
        (0..).zip(quirks).for_each(|(bit, quirk)| fake.set(quirk, case >> bit & 1));
        let driver = Cuda::new(&device.context).unwrap();
        (0..2).for_each(|_| assert_waits(device, &driver));
        assert_eq!(["streams", "events", "segments"].map(|it| fake.get(it)), [1, 0, 0]);
    }
}

fn a_slow_free_is_not_taken_for_one_that_waits(device: &Device, fake: &Fake) {
    fake.set("free_returns", 1);
    fake.set("slow_frees", 2);
    let driver = Cuda::new(&device.context).unwrap();
    (0..4).for_each(|_| assert_waits(device, &driver));
}

fn a_free_that_cannot_be_checked_is_not_trusted(device: &Device, fake: &Fake) {
    let (driver, stream) = (Cuda::new(&device.context).unwrap(), busy_stream(device));
    let quirks = ["free_returns", "host_free_returns", "streams_run_out"];
    quirks.iter().for_each(|quirk| fake.set(quirk, 1));
    wait(&driver).unwrap();
    assert!(is_idle(&driver, &stream));
    // Nor is it distrusted for good.
    quirks.iter().for_each(|quirk| fake.set(quirk, 0));
    assert_waits_beside_a_capture(device, &driver);
}

fn pinned_memory_spares_a_capture_if_only_its_free_waits(device: &Device, fake: &Fake) {
    fake.set("free_returns", 1);
    the_first_wait_and_later_ones_spare_a_capture(device);
}

fn the_last_resort_reports_the_capture_that_it_spoils(device: &Device, fake: &Fake) {
    fake.set("free_returns", 1);
    fake.set("host_free_returns", 1);
    let driver = Cuda::new(&device.context).unwrap();
    device.capture(|| assert_eq!(wait(&driver).unwrap_err().call, "cuCtxSynchronize"));
}

fn a_family_checks_once_and_only_in_a_wait(device: &Device, fake: &Fake) {
    let counts = || ["host_functions", "device_waits", "context_waits"].map(|it| fake.get(it));
    let before = counts();
    let parent = device.builder().build().unwrap();
    let child = parent.child("child", 2 << 20).fixed().build().unwrap();
    assert_eq!(counts(), before);

    wait(parent.driver()).unwrap();
    let [host_functions, device_waits, context_waits] = counts();
    wait(child.driver()).unwrap();
    assert_eq!(counts(), [host_functions, device_waits + 1, context_waits]);
}
