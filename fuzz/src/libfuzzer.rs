//! The libfuzzer-sys crate would change the features of `cc`, and so rebuild wasmtime.

#[cfg(feature = "libfuzzer")]
pub fn run(target: fn(&[u8])) {
    use std::ffi::{CString, c_char, c_int};

    type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;
    #[link(name = "stdc++")]
    #[link(name = "fuzzer", kind = "static")]
    unsafe extern "C" {
        fn LLVMFuzzerRunDriver(count: &mut c_int, all: &mut *mut *mut c_char, _: Callback)
        -> c_int;
    }

    static TARGET: std::sync::OnceLock<fn(&[u8])> = std::sync::OnceLock::new();
    /// A panic can't unwind out of this, so it aborts, and libFuzzer saves the input.
    unsafe extern "C" fn try_input(bytes: *const u8, length: usize) -> c_int {
        // SAFETY: libFuzzer passes a live buffer of this length.
        TARGET.wait()(unsafe { std::slice::from_raw_parts(bytes, length) });
        0
    }

    TARGET.get_or_init(|| target);
    let arguments = std::env::args().skip(1).map(|it| CString::new(it).unwrap().into_raw());
    let mut arguments: Vec<_> = arguments.chain([std::ptr::null_mut()]).collect();
    let (mut count, mut all) = (arguments.len() as c_int - 1, arguments.as_mut_ptr());
    // SAFETY: these are a C `main`'s arguments, and they outlive the call.
    std::process::exit(unsafe { LLVMFuzzerRunDriver(&mut count, &mut all, try_input) })
}

#[cfg(not(feature = "libfuzzer"))]
pub fn run(_: fn(&[u8])) {
    panic!("this build has no libFuzzer; start it with fuzz/run");
}
