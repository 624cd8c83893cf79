//! The sender's side: a descriptor for each page, made once and kept until the page is released.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use cupool::Cuda;
use cupool::cudarc::driver::sys::{self, CUmemAllocationHandleType};
use cupool::driver::{RawPage, entered};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Origin, Result, SharedPage, Ticket};
use crate::FrameworkPool;
use crate::device::check;

/// `select` cannot watch a descriptor from this number on, so the lower ones are left to the program.
const FIRST_DESCRIPTOR: c_int = 1024;

/// PyTorch's handle for a live block in mapped pages, and the block's offset in the handle's memory.
/// `nonce` is a random number of this process, and `version` is that of the handle's format.
pub(crate) fn export(
    pool: &FrameworkPool<Cuda>,
    address: u64,
    nonce: u64,
    version: u8,
) -> Result<(Vec<u8>, u64)> {
    pool.with_mappings(address, |block, mappings| {
        let mapped: Vec<_> = mappings.pages(block).collect();
        let (first, _) = mapped.first().ok_or("it is not in mapped pages")?;
        let (start, page_bytes) = (first.start, first.end - first.start);
        assert!(mapped.iter().all(|(range, _)| range.end - range.start == page_bytes));
        let mut pages = Vec::new();
        for &(_, number) in &mapped {
            let page = mappings.page_mut(number);
            let file = match &mut page.file {
                Some(file) => file,
                none => none.insert(export_page(pool.device(), page.handle)?),
            };
            pages.push(SharedPage { number, descriptor: file.as_raw_fd() as u64 });
        }
        let reserved = mappings.reservations.range(..=start).next_back();
        let (&first, &end) = reserved.expect("a page is mapped at reserved addresses");
        let origin = Origin { process: std::process::id().into(), nonce, addresses: first..end };
        Ok((Ticket { origin, start, page_bytes, pages }.to_handle(version), address - start))
    })?
}

fn export_page(cuda: &Cuda, RawPage(page): RawPage) -> Result<OwnedFd> {
    let mut descriptor: c_int = -1;
    let kind = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    let output = (&raw mut descriptor).cast();
    // SAFETY: the caller keeps the page, and the call writes one new descriptor to the local.
    let export = || unsafe { sys::cuMemExportToShareableHandle(output, page, kind, 0) };
    entered(cuda, || check("cuMemExportToShareableHandle", export())).map_err(|error| {
        let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        format!("{error}. Each shared page takes a file descriptor, and `ulimit -Hn` is {limit}")
    })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(out_of_the_way(unsafe { OwnedFd::from_raw_fd(descriptor) }))
}

/// Moves a descriptor to a high number, if the process's hard limit allows one. A model's first 4 GiB
/// alone have 2,048 pages, twice the usual soft limit, so the soft limit is raised when it is in the way.
fn out_of_the_way(file: OwnedFd) -> OwnedFd {
    let moved = fcntl_dupfd_cloexec(&file, FIRST_DESCRIPTOR).or_else(|_| {
        let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        fcntl_dupfd_cloexec(&file, FIRST_DESCRIPTOR)
    });
    moved.unwrap_or(file)
}
