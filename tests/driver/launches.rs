//! Launches, which take another way on releases of cudarc that hide a kernel's handle.

use cupool::Launch;
use cupool::cudarc::driver::LaunchConfig;

use crate::{Device, assert_says};

scenarios! {
    fake: ;
    both: a_kernel_gets_its_buffers_and_values;
}

fn a_kernel_gets_its_buffers_and_values(device: &Device) {
    let module = device.context.load_module(include_str!("../suite/kernels.ptx").into()).unwrap();
    let kernel = module.load_function("write_bytes").unwrap();
    let mut x = device.lane().alloc_zeros::<u8>(4).unwrap();
    let mut launch = Launch::new(&device.stream, &kernel);
    launch.arg(x.slice_mut(1..).unwrap()).arg(&2_u64).arg(&7_u32);
    let config = LaunchConfig::for_num_elems(1 << 30);
    // SAFETY: these are the kernel's arguments.
    let (plain, cooperative) =
        unsafe { (launch.launch(config), launch.launch_cooperative(config)) };
    drop(launch);
    assert_eq!((plain, x.to_vec(&device.stream).unwrap()), (Ok(()), vec![0, 7, 7, 0]));
    // No device has room for so many blocks at once.
    assert_says(cooperative, &["cuLaunchCooperativeKernel"]);
}
