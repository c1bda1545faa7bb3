//! The interface that perf events, waits and probes present to `decide` and `emit`.

use core::ffi::c_void;

use recorder_common::field::Values;
use recorder_common::kernel::Settings;

/// One sample, wait or probe hit. The program runs in the task that it belongs to.
pub trait Source: Copy {
    /// The program's context, which some helpers take as an argument.
    fn context(self) -> *mut c_void;
    fn ip(self) -> u64;
    fn in_user_space(self) -> bool;
    /// The sample's weight.
    fn period(self) -> u64;
    fn addr(self) -> u64;
    /// Calls `take` with the raw data for a relayed sample.
    fn with_raw<T>(self, take: impl FnOnce(&[u8]) -> T) -> T;
    /// Whether the stack has kernel frames. A wait's has, even if its `ip` is in user space.
    fn has_kernel_frames(self) -> bool;
    /// See `Field::State`.
    fn state(self) -> u64;
    /// The key of a probe's site, for the labels that are read from its arguments.
    fn site(self) -> u64 {
        0
    }
    /// Whether `--aggregate` may count it with others.
    fn may_be_merged(self) -> bool;
    /// Sets the fields that only this source knows.
    fn fill_in(self, settings: &Settings, values: &mut Values);
}
