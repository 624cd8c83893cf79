//! Names the library, so that PyTorch's allocator can link to the copy that Python has loaded.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcupool_python.so");
}
