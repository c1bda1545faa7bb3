//! The program that is run for each sample of a perf event, and its context:
//! `struct bpf_perf_event_data`.

use core::arch::asm;
use core::ffi::c_void;

use recorder_common::field::{Field, Values};
use recorder_common::kernel::{Architecture, Settings};
use zerocopy::IntoBytes;

use crate::decide::{decide, settings};
use crate::emit::{STATES, emit};
use crate::fetch::{self, read_kernel_word};
use crate::source::Source;

// aya's `#[perf_event]` discards the return value, which says whether to write the sample.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
fn filter_sample(pointer: *mut c_void) -> u32 {
    run::<true>(pointer)
}

/// For [`Settings::is_plain`]. Most of the time to load a program goes into removing dead code, and
/// this program is built without most of that code.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
fn filter_numbers(pointer: *mut c_void) -> u32 {
    run::<false>(pointer)
}

#[inline(always)]
fn run<const FULL: bool>(pointer: *mut c_void) -> u32 {
    let settings = settings();
    let context = Context::new(pointer, settings);
    // Neither can fail: userspace gives the maps an entry for every possible CPU.
    let (Some(state), Some(verdict)) =
        (STATES.get_ptr_mut(fetch::cpu()), decide::<FULL>(context, settings))
    else {
        return 0;
    };
    emit::<FULL>(context, verdict, settings, state).into()
}

/// The interrupted registers, followed by the period and the data address.
#[derive(Clone, Copy)]
pub struct Context {
    pointer: *mut c_void,
    architecture: Architecture,
}

impl Source for Context {
    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.pointer
    }

    #[inline(always)]
    fn ip(self) -> u64 {
        self.word::<128, 256>()
    }

    #[inline(always)]
    fn period(self) -> u64 {
        self.word::<168, 272>()
    }

    #[inline(always)]
    fn addr(self) -> u64 {
        self.word::<176, 280>()
    }

    #[inline(always)]
    fn with_raw<T>(self, take: impl FnOnce(&[u8]) -> T) -> T {
        take([self.period(), self.addr()].as_bytes())
    }

    #[inline(always)]
    fn has_kernel_frames(self) -> bool {
        !self.in_user_space()
    }

    #[inline(always)]
    fn state(self) -> u64 {
        0
    }

    #[inline(always)]
    fn may_be_merged(self) -> bool {
        true
    }

    /// Tests the code segment's privilege level on x86-64, and the exception level on aarch64.
    #[inline(always)]
    fn in_user_space(self) -> bool {
        match self.architecture {
            Architecture::X86_64 => self.load::<136>() & 3 != 0,
            Architecture::Aarch64 => self.load::<264>() & 0xf == 0,
        }
    }

    #[inline(always)]
    fn fill_in(self, settings: &Settings, values: &mut Values) {
        let wanted = |field| settings.direct.contains(field);
        if wanted(Field::Ip) {
            values.set(Field::Ip, self.ip());
        }
        if wanted(Field::Period) {
            values.set(Field::Period, self.period());
        }
        if wanted(Field::Addr) {
            values.set(Field::Addr, self.addr());
        }
        if wanted(Field::Mode) {
            values.set(Field::Mode, 1 + u64::from(self.in_user_space()));
        }
        if wanted(Field::Wait) || wanted(Field::State) {
            values.set(Field::Wait, 0);
            values.set(Field::State, 0);
        }
        if settings.prepared_len == 0 {
            return;
        }
        let Some(sample) = self.prepared_sample() else { return };
        for field in settings.prepared.iter().take(settings.prepared_len as usize) {
            if let Some(word) = read_kernel_word(sample + field.byte_offset) {
                values.set_slot(field.slot as usize, word & field.mask);
            }
        }
    }
}

impl Context {
    #[inline(always)]
    pub fn new(pointer: *mut c_void, settings: &Settings) -> Self {
        Self { pointer, architecture: settings.architecture }
    }

    /// The address of the kernel's `perf_event`. Behind the view that the verifier presents, the
    /// context is three pointers: registers, sample and event.
    #[inline(always)]
    pub fn event(self) -> Option<u64> {
        read_kernel_word(self.pointer as u64 + 16)
    }

    /// The address of the kernel's `perf_sample_data`.
    #[inline(always)]
    fn prepared_sample(self) -> Option<u64> {
        read_kernel_word(self.pointer as u64 + 8)
    }

    #[inline(always)]
    fn word<const X86_64: usize, const AARCH64: usize>(self) -> u64 {
        match self.architecture {
            Architecture::X86_64 => self.load::<X86_64>(),
            Architecture::Aarch64 => self.load::<AARCH64>(),
        }
    }

    /// The verifier wants the offset inside the load instruction. Given plain loads, the compiler
    /// would merge those of the two architectures into one with a computed address.
    #[inline(always)]
    fn load<const OFFSET: usize>(self) -> u64 {
        let word;
        // SAFETY: the verifier checks the offset against the context of the running architecture.
        unsafe {
            asm!(
                "{word} = *(u64 *)({context} + {offset})",
                word = out(reg) word,
                context = in(reg) self.pointer,
                offset = const OFFSET,
                options(nostack, readonly),
            );
        }
        word
    }
}
