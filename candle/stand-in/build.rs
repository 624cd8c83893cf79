//! Gives the library the driver's name, so that a binary which is linked to it runs on either.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
}
