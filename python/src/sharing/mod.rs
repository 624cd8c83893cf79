//! Mapping one process's pages in another, for the tensors that `torch.multiprocessing` sends.
//!
//! CUDA's own handles do not cover mapped pages. A page travels as a file descriptor, which only a
//! socket can carry without the right to trace its owner. So a process that shares a block starts a
//! thread that serves one, and gives the receiver a [`Ticket`] with its name.

use std::ffi::c_int;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use cupool::cudarc::driver::sys::{self, CUmemAllocationHandleType};
use cupool::driver::{DriverResult, RawPage, entered};
use cupool::{Cuda, Driver};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::adapter::ADAPTER;
use crate::device::check;
use crate::proxy::lock;

/// How long either process waits for the other.
const PATIENCE: Duration = Duration::from_secs(60);
const FILE_DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A process's socket.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Exporter {
    name: u64,
    /// Any process can list the sockets, so one must also have been given this.
    secret: [u64; 2],
}

/// What another process needs to map a block.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Ticket {
    exporter: Exporter,
    device: u64,
    address: u64,
    /// The addresses of the block's pages.
    start: u64,
    end: u64,
}

fn write_words(mut out: impl Write, words: &[u64]) -> io::Result<()> {
    out.write_all(&words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())
}

fn read_words<const N: usize>(mut input: impl Read) -> io::Result<[u64; N]> {
    let mut words = [[0; 8]; N];
    input.read_exact(words.as_flattened_mut()).map(|()| words.map(u64::from_ne_bytes))
}

fn driver<T>(cuda: &Cuda, calls: impl FnOnce() -> DriverResult<T>) -> Result<T> {
    Ok(entered(cuda, calls).map_err(cupool::Error::from)?)
}

impl Exporter {
    fn socket_address(self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("cupool-{:016x}", self.name))
    }

    fn start() -> io::Result<Self> {
        let [name, secret @ ..] = read_words::<3>(std::fs::File::open("/dev/urandom")?)?;
        let exporter = Self { name, secret };
        let listener = UnixListener::bind_addr(&exporter.socket_address()?)?;
        let thread = || std::thread::Builder::new().name("cupool-sharing".into());
        thread().spawn(move || {
            for socket in listener.incoming() {
                // The receiver learns of a failure from the socket's closing.
                let serve = |socket| thread().spawn(move || _ = exporter.serve(&socket));
                if socket.and_then(serve).is_err() {
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
        })?;
        Ok(exporter)
    }

    /// Sends the pages that a ticket names, each with its size.
    fn serve(self, socket: &UnixStream) -> Result<()> {
        socket.set_read_timeout(Some(PATIENCE))?;
        let [device, mut address, end, secret @ ..] = read_words::<5>(socket)?;
        if secret != self.secret {
            return Err("the secret is wrong".into());
        }
        let pool = ADAPTER.existing(device as c_int)?.ok_or("the device has no pool")?;
        while address < end {
            let (range, file) = pool.with_mapping(address, |mapping| match mapping {
                Some((range, Some(page))) => export(pool.device(), page).map(|file| (range, file)),
                _ => Err("no page is there".into()),
            })?;
            send(socket, range.end - range.start, &file)?;
            address = range.end;
        }
        Ok(())
    }
}

fn export(cuda: &Cuda, RawPage(page): RawPage) -> Result<OwnedFd> {
    let mut file: c_int = -1;
    // SAFETY: the caller keeps the page, and the call writes one new descriptor to the local.
    unsafe {
        let output = (&raw mut file).cast();
        driver(cuda, || {
            let code = sys::cuMemExportToShareableHandle(output, page, FILE_DESCRIPTOR, 0);
            check("cuMemExportToShareableHandle", code)
        })?;
        Ok(OwnedFd::from_raw_fd(file))
    }
}

fn send(socket: &UnixStream, bytes: u64, file: &OwnedFd) -> io::Result<()> {
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (files, mut control) = ([file.as_fd()], SendAncillaryBuffer::new(&mut space));
    control.push(SendAncillaryMessage::ScmRights(&files));
    let data = bytes.to_ne_bytes();
    let send = || {
        rustix::net::sendmsg(socket, &[io::IoSlice::new(&data)], &mut control, SendFlags::NOSIGNAL)
    };
    Ok(rustix::io::retry_on_intr(send).map(drop)?)
}

fn receive(socket: &UnixStream) -> Result<(u64, OwnedFd)> {
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut data, mut control) = ([0; 8], RecvAncillaryBuffer::new(&mut space));
    rustix::io::retry_on_intr(|| {
        let buffers = &mut [io::IoSliceMut::new(&mut data)];
        rustix::net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((u64::from_ne_bytes(data), file.ok_or("its sender did not give its pages")?))
}

impl Ticket {
    /// For a live block in mapped pages.
    pub(crate) fn new(address: u64) -> Result<Self> {
        let (device, pool) = ADAPTER.owner(address, false)?;
        let block = pool.export(address)?;
        // A device that cannot export pages is found out here, where the error can be raised.
        let page_of = |address| {
            pool.with_mapping(address, |mapping| match mapping {
                Some((range, Some(page))) => export(pool.device(), page).map(|_| range),
                _ => Err("it is not in mapped pages".into()),
            })
        };
        let (start, end) = (page_of(block.start)?.start, page_of(block.end - 1)?.end);
        let mut known = lock(&ADAPTER.exporter);
        let exporter = known.map_or_else(Exporter::start, Ok)?;
        *known = Some(exporter);
        Ok(Self { exporter, device: device as u64, address, start, end })
    }
}

/// Another process's pages, mapped in this one. They stay even if that process lets go of them.
pub(crate) struct Import {
    cuda: Cuda,
    addresses: Range<u64>,
    pages: Vec<Range<u64>>,
}

impl Import {
    /// Maps a ticket's pages for `cuda` and its peers, and returns the block's address here.
    pub(crate) fn new(cuda: &Cuda, ticket: &Ticket) -> Result<(Self, u64)> {
        let Ticket { exporter, device, address, start, end } = *ticket;
        let socket = UnixStream::connect_addr(&exporter.socket_address()?).map_err(|error| {
            format!("its sender has ended, or has another network namespace: {error}")
        })?;
        socket.set_read_timeout(Some(PATIENCE))?;
        write_words(&socket, &[device, start, end, exporter.secret[0], exporter.secret[1]])?;
        let bytes = end.wrapping_sub(start);
        let base = driver(cuda, || cuda.reserve_addresses(bytes))?;
        let mut import =
            Self { cuda: cuda.clone(), addresses: base..base + bytes, pages: Vec::new() };
        let mut next = base;
        while next < base + bytes {
            let (page_bytes, file) = receive(&socket)?;
            if page_bytes > base + bytes - next {
                return Err("its sender no longer has it".into());
            }
            driver(cuda, || import.map(next..next + page_bytes, &file))?;
            next += page_bytes;
        }
        // SAFETY: the range is mappings that were made just now.
        let open = |peer| unsafe { cuda.set_access(base, bytes, peer) };
        driver(cuda, || {
            let peers = cuda.neighbours()?.peers;
            // A peer that cannot reach the sender's device could not reach its other memory either.
            (0..64).filter(|peer| peers & (1 << peer) != 0).for_each(|peer| _ = open(Some(peer)));
            open(None)
        })?;
        Ok((import, base + (address - start)))
    }

    fn map(&mut self, range: Range<u64>, file: &OwnedFd) -> DriverResult {
        let mut page = 0;
        // SAFETY: the driver checks the descriptor, and the addresses are ours and vacant. A mapping
        // keeps its page, so the handle is not needed again.
        unsafe {
            let file = file.as_raw_fd() as usize as _;
            let code = sys::cuMemImportFromShareableHandle(&mut page, file, FILE_DESCRIPTOR);
            check("cuMemImportFromShareableHandle", code)?;
            let mapped = self.cuda.map(range.start, range.end - range.start, RawPage(page));
            self.pages.extend(mapped.is_ok().then_some(range));
            mapped.and(self.cuda.release_page(RawPage(page)))
        }
    }
}

impl Drop for Import {
    /// In a forked child, or if the device cannot be waited for, the pages stay with the process.
    fn drop(&mut self) {
        let Self { cuda, addresses, pages } = self;
        if cuda.forked() {
            return;
        }
        // SAFETY: the mappings and addresses are ours, and all work on them has finished.
        _ = entered(cuda, || unsafe {
            cuda.synchronize_device()?;
            pages.iter().try_for_each(|page| cuda.unmap(page.start, page.end - page.start))?;
            cuda.free_addresses(addresses.start, addresses.end - addresses.start)
        });
    }
}
