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
    /// Sets those of the filter's fields that only this source knows.
    fn fill_in(self, settings: &Settings, values: &mut Values);
}
