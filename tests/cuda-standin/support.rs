//! Runs Rust tests on the CUDA stand-in. Include it with `#[path = "..."] mod standin;`.
//!
//! With `GRADHOOK_TEST_GPU=1`, tests use the machine's own driver, and those that need the
//! stand-in's counters or faults are skipped.

// Each test target uses a different part.
#![allow(dead_code)]

use std::ffi::CStr;
use std::io::Write;
use std::ops::Sub;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use libloading::Library;

/// Set in a process that already has the stand-in on its library path.
const DIRECTORY: &str = "STANDIN_DIRECTORY";

/// What kernels do when they are launched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// They run with checks of bounds, alignment, initialisation and races.
    Checked,
    /// They run several times faster, without the checks.
    Plain,
    /// Nothing runs and no memory is touched. Copies to the host give zeros.
    CountOnly,
}

/// The emulated machine.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub mode: Mode,
    pub devices: usize,
    /// Bytes on each device.
    pub memory: u64,
    /// Whether there is an NVRTC that compiles for these devices.
    pub nvrtc: bool,
    /// The CUDA version of the driver, as 1000 major + 10 minor.
    pub driver_version: i32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            mode: Mode::Checked,
            devices: 8,
            memory: 16 << 30,
            nvrtc: true,
            driver_version: 12040,
        }
    }
}

impl Options {
    /// Where this machine's libraries are.
    pub fn directory(self) -> PathBuf {
        let directory = build(self.mode);
        if self.nvrtc { directory.into() } else { directory.join("without-nvrtc") }
    }

    /// Makes a command find the stand-in in place of the driver, NVRTC and NCCL.
    pub fn apply(self, command: &mut Command) -> &mut Command {
        let directory = self.directory();
        let others = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let others = std::env::split_paths(&others).filter(|path| path.is_absolute());
        let path = std::env::join_paths([directory.clone()].into_iter().chain(others)).unwrap();
        command
            .env("LD_LIBRARY_PATH", path)
            .env(DIRECTORY, directory)
            .env("STANDIN_DEVICES", self.devices.to_string())
            .env("STANDIN_MEMORY", self.memory.to_string())
            .env("STANDIN_DRIVER_VERSION", self.driver_version.to_string())
            .env("STANDIN_EXECUTE", if self.mode == Mode::CountOnly { "0" } else { "1" })
    }
}

/// What one device has been asked to do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Counters {
    /// Calls that launch a kernel or a graph.
    pub launches: u64,
    /// Waits for a stream, an event or a copy.
    pub syncs: u64,
    /// Waits for the whole device, which a plain free is too.
    pub device_syncs: u64,
    /// Polls of a stream or an event.
    pub queries: u64,
    /// Of device memory and of pinned memory.
    pub allocations: u64,
    pub copies: u64,
    pub memsets: u64,
    pub collectives: u64,
    pub bytes_in_use: i64,
    /// Calls to NVRTC in the whole process, whether or not the result was on disk already.
    pub compilations: u64,
    /// Kernels that were launched, on their own or in a graph.
    pub kernels: u64,
    /// The launches that were of a graph.
    pub graph_launches: u64,
    /// Graphs that were made ready to launch.
    pub instantiations: u64,
    /// In copies from the host.
    pub uploaded_bytes: u64,
}

impl Sub for Counters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            launches: self.launches - earlier.launches,
            syncs: self.syncs - earlier.syncs,
            device_syncs: self.device_syncs - earlier.device_syncs,
            queries: self.queries - earlier.queries,
            allocations: self.allocations - earlier.allocations,
            copies: self.copies - earlier.copies,
            memsets: self.memsets - earlier.memsets,
            collectives: self.collectives - earlier.collectives,
            bytes_in_use: self.bytes_in_use - earlier.bytes_in_use,
            compilations: self.compilations - earlier.compilations,
            kernels: self.kernels - earlier.kernels,
            graph_launches: self.graph_launches - earlier.graph_launches,
            instantiations: self.instantiations - earlier.instantiations,
            uploaded_bytes: self.uploaded_bytes - earlier.uploaded_bytes,
        }
    }
}

pub fn is_real_gpu() -> bool {
    std::env::var_os("GRADHOOK_TEST_GPU").is_some_and(|value| value == "1")
}

/// The `gradhook` command: the one beside this test, as in the GPU bundle, or else Cargo's.
pub fn gradhook(built: &str) -> Command {
    let beside = std::env::current_exe().unwrap().with_file_name("gradhook");
    Command::new(if beside.is_file() { &beside } else { Path::new(built) })
}

/// Says why the calling test does nothing, past the test runner's capture.
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    let name = thread.name().unwrap_or("a test");
    let _ = writeln!(std::io::stderr(), "skipped {name}: {reason}");
}

/// Gives this process the stand-in with the default options, which its tests then share.
/// Call it before anything looks for the driver.
pub fn load() {
    if !is_real_gpu() {
        libraries();
    }
}

/// Runs the calling test again in a process with a machine of its own, and `test` only there.
pub fn isolated(options: Options, test: impl FnOnce()) {
    if is_real_gpu() {
        return skip("it needs the stand-in");
    }
    if std::env::var_os("STANDIN_ISOLATED").is_some() {
        return test();
    }
    let thread = std::thread::current();
    let name = thread.name().expect("call `isolated` from a test's own thread");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([name, "--exact", "--include-ignored", "--nocapture"]);
    let output = options.apply(&mut command).env("STANDIN_ISOLATED", "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    print!("{report}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "the test failed on the stand-in: {}", output.status);
    assert!(report.contains(" 1 passed;"), "the test did not run on the stand-in");
}

pub fn counters(device: usize) -> Counters {
    let mut counters = Counters::default();
    control(0, "standin_counters", device, &raw mut counters as u64);
    counters
}

/// How many of [`Counters::kernels`] had a name that starts like this.
pub fn kernels_named(device: usize, prefix: &CStr) -> u64 {
    total("standin_kernels_named", device, prefix.as_ptr() as u64)
}

/// The bytes that those have stored in device memory. It first runs queued work, and needs
/// [`Mode::Checked`].
pub fn stored_by(device: usize, prefix: &CStr) -> u64 {
    total("standin_stored_by", device, prefix.as_ptr() as u64)
}

/// The bytes that kernels, memsets and copies within the device have so far read and written, in
/// allocations of at least this size. It first runs queued work, and needs [`Mode::Checked`].
pub fn traffic(device: usize, least_allocation_bytes: usize) -> u64 {
    total("standin_traffic", device, least_allocation_bytes as u64)
}

/// How much kernels have done so far: each thread's accesses to device and shared memory, its
/// barriers and its warp-wide operations. It first runs queued work, and needs [`Mode::Checked`].
pub fn steps(device: usize) -> u64 {
    total("standin_steps", device, 0)
}

/// Sets how many bytes a device has in all.
pub fn set_memory(device: usize, bytes: u64) {
    control(0, "standin_set_memory", device, bytes);
}

/// Makes every later call on a device fail, as after a crash in a kernel.
pub fn break_device(device: usize) {
    const LAUNCH_FAILED: u64 = 719;
    break_device_with(device, LAUNCH_FAILED);
}

/// The same, with a result code of the caller's choice.
pub fn break_device_with(device: usize, code: u64) {
    control(0, "standin_break_device", device, code);
}

/// Runs `work` as a trainer that captures a graph. A query, a wait or an allocation on another
/// thread is then a fault, unless that thread has relaxed its capture mode.
pub fn while_capturing(work: impl FnOnce()) {
    control(0, "standin_set_capturing", 0, 1);
    work();
    control(0, "standin_set_capturing", 0, 0);
}

/// Gives a device's NCCL communicators the error of a lost connection.
pub fn break_link(device: usize) {
    control(1, "standin_break_link", device, 0);
}

fn control(library: usize, name: &str, device: usize, argument: u64) {
    // SAFETY: each control takes a device's ordinal, and at most one 64-bit argument.
    unsafe {
        let function = libraries()[library].get::<extern "C" fn(i32, u64)>(name.as_bytes());
        function.unwrap()(device as i32, argument);
    }
}

fn total(name: &str, device: usize, argument: u64) -> u64 {
    // SAFETY: as in `control`, and each total has 64 bits.
    unsafe {
        let function = libraries()[0].get::<extern "C" fn(i32, u64) -> u64>(name.as_bytes());
        function.unwrap()(device as i32, argument)
    }
}

/// Once they are loaded, a later search by name finds them. The first brings NVRTC along.
fn libraries() -> &'static [Library; 2] {
    static LIBRARIES: OnceLock<[Library; 2]> = OnceLock::new();
    LIBRARIES.get_or_init(|| {
        let inherited = std::env::var_os(DIRECTORY).map(PathBuf::from);
        let directory = inherited.unwrap_or_else(|| build(Mode::Checked).to_owned());
        // SAFETY: their initialisers only reserve memory.
        ["libcuda.so", "libnccl.so.2"]
            .map(|name| unsafe { Library::new(directory.join(name)) }.unwrap())
    })
}

fn build(mode: Mode) -> &'static Path {
    static BUILDS: [OnceLock<PathBuf>; 2] = [const { OnceLock::new() }; 2];
    let is_plain = mode == Mode::Plain;
    BUILDS[usize::from(is_plain)].get_or_init(|| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/cuda-standin/build.py");
        let mut command = Command::new("python3");
        command.arg(script).args(is_plain.then_some("--plain")).stderr(Stdio::inherit());
        let output = command.output().expect("the CUDA stand-in needs python3");
        assert!(output.status.success(), "the CUDA stand-in did not build");
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    })
}
