//! What the rest of the program needs of whatever it was run for.

use core::ffi::c_void;

use recorder_common::field::Values;
use recorder_common::kernel::Settings;

/// One occurrence, in the task that it is about.
pub trait Source: Copy {
    /// What the kernel gave the program, which helpers want back.
    fn context(self) -> *mut c_void;
    fn ip(self) -> u64;
    fn in_user_space(self) -> bool;
    /// Its weight.
    fn period(self) -> u64;
    fn addr(self) -> u64;
    /// Calls back with what a relayed sample has for raw data.
    fn with_raw<T>(self, take: impl FnOnce(&[u8]) -> T) -> T;
    /// A wait has them, though it counts for its place in user space.
    fn has_kernel_frames(self) -> bool;
    /// See `Field::State`.
    fn state(self) -> u64;
    /// Whether `--aggregate` may count it with others.
    fn may_be_merged(self) -> bool;
    /// Sets those of the filter's fields that only this source knows.
    fn fill_in(self, settings: &Settings, values: &mut Values);
}
