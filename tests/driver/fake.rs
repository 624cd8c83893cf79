//! Running a test in a process of its own, whose libcuda is `fake.c`.

use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs, thread};

use libloading::Library;

/// Tells a test that it is in that process.
const IS_CHILD: &str = "CUPOOL_TEST_ON_FAKE";

/// The fake driver's switches and counters, which `fake.c` lists.
pub struct Fake(Library);

impl Fake {
    fn variable(&self, name: &str) -> *mut i32 {
        // SAFETY: each `fake_` symbol is an `int`.
        unsafe { *self.0.get(format!("fake_{name}")).unwrap() }
    }

    pub fn set(&self, name: &str, value: i32) {
        // SAFETY: the library is loaded, and no other thread is calling it.
        unsafe { self.variable(name).write(value) }
    }

    pub fn get(&self, name: &str) -> i32 {
        // SAFETY: as in `set`.
        unsafe { self.variable(name).read() }
    }
}

/// Compiles the library, and returns its folder.
fn compile() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fake-driver");
    fs::create_dir_all(&folder).unwrap();
    let partial = folder.join(std::process::id().to_string());
    let mut command = Command::new("cc");
    command.args(["-shared", "-fPIC", "-x", "c", "-", "-o"]).arg(&partial).stdin(Stdio::piped());
    let mut compiler = command.spawn().expect("these tests need a C compiler");
    compiler.stdin.take().unwrap().write_all(include_bytes!("fake.c")).unwrap();
    assert!(compiler.wait().unwrap().success());
    fs::rename(partial, folder.join("libcuda.so.1")).unwrap();
    // cudarc looks for this name first. An earlier run may have made the link.
    _ = symlink("libcuda.so.1", folder.join("libcuda.so"));
    folder
}

/// Runs the calling test again in a new process, and there runs `scenario`.
pub fn run(scenario: impl FnOnce(&Fake)) {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    if env::var_os(IS_CHILD).is_some() {
        // SAFETY: the fake library has no initialisers.
        return scenario(&Fake(unsafe { Library::new("libcuda.so.1") }.unwrap()));
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap()]);
    child.env(IS_CHILD, "1").env("LD_LIBRARY_PATH", FOLDER.get_or_init(compile));
    let output = child.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains(" 1 passed"), "{}\n{text}", output.status);
}
