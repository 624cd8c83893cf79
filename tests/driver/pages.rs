//! Devices that advertise a kind of page which they cannot map.

use cupool::{Backing, Cuda, MIB, Pool};

use crate::fake::Fake;
use crate::{Device, assert_says};

scenarios! {
    fake: a_flag_that_fails_is_dropped_and_the_other_is_kept,
        a_pool_that_must_be_shareable_is_refused_if_such_pages_fail,
        a_failure_of_every_page_decides_nothing,
        a_family_tries_one_page_and_a_pinned_pool_none;
    both: a_pool_holds_data;
}

fn use_and_close(device: &Device, pool: Pool) {
    let mut x = pool.lane(&device.stream).unwrap().alloc::<u8>(3).unwrap();
    x.upload(&device.stream, &[1, 2, 3]).unwrap();
    assert_eq!(x.to_vec(&device.stream).unwrap(), [1, 2, 3]);
    drop(x);
    pool.close().unwrap();
}

fn last_flags(fake: &Fake) -> [i32; 2] {
    [fake.get("last_page_has_rdma"), fake.get("last_page_is_shareable")]
}

fn a_pool_holds_data(device: &Device) {
    use_and_close(device, device.builder().build().unwrap());
    use_and_close(device, device.builder().shareable().fixed().build().unwrap());
}

/// Some drivers for WSL2 fail in the first way.
fn a_flag_that_fails_is_dropped_and_the_other_is_kept(device: &Device, fake: &Fake) {
    for [rdma_fails, sharing_fails] in [[1, 0], [0, 1], [1, 1], [0, 0]] {
        fake.set("rdma_fails", rdma_fails);
        fake.set("sharing_fails", sharing_fails);
        use_and_close(device, device.builder().build().unwrap());
        assert_eq!(last_flags(fake), [1 - rdma_fails, 0]);

        let driver = Cuda::new(&device.context).unwrap().with_shareable_pages().unwrap();
        use_and_close(device, Pool::builder(driver).budget(4 * MIB).fixed().build().unwrap());
        assert_eq!(last_flags(fake), [1 - rdma_fails, 1 - sharing_fails]);
        assert_eq!([fake.get("pages"), fake.get("reservations")], [0, 0]);
    }
}

fn a_pool_that_must_be_shareable_is_refused_if_such_pages_fail(device: &Device, fake: &Fake) {
    fake.set("sharing_fails", 1);
    assert_says(device.builder().shareable().build(), &["cannot export its pages"]);
}

fn a_failure_of_every_page_decides_nothing(device: &Device, fake: &Fake) {
    for (failure, words) in [("card_is_full", "out of memory"), ("access_fails", "cuMemSetAccess")]
    {
        for rdma_fails in [0, 1] {
            fake.set("rdma_fails", rdma_fails);
            fake.set(failure, 1);
            let pool = device.builder().build().unwrap();
            assert_says(pool.lane(&device.stream).unwrap().alloc::<u8>(3), &[words]);
            fake.set(failure, 0);
            use_and_close(device, pool);
            assert_eq!(last_flags(fake), [1 - rdma_fails, 0]);
            assert_eq!([fake.get("pages"), fake.get("reservations")], [0, 0]);
        }
    }
}

fn a_family_tries_one_page_and_a_pinned_pool_none(device: &Device, fake: &Fake) {
    use_and_close(device, device.builder().backing(Backing::Pinned).build().unwrap());
    assert_eq!(fake.get("pages_created"), 0);
    let parent = device.builder().build().unwrap();
    (0..3).for_each(|_| use_and_close(device, parent.child("one page", 2 * MIB).build().unwrap()));
    assert_eq!(fake.get("pages_created"), 1 + 3);
}
