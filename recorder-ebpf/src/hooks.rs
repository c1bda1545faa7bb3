//! The programs that mark a process's table stale when it maps code. Each runs after the kernel
//! has written the record of the new mapping. Userspace attaches whichever kind the kernel has.

use aya_ebpf::helpers::generated::{bpf_get_current_task_btf, bpf_ktime_get_ns, bpf_task_pt_regs};
use recorder_common::kernel::Architecture;
use recorder_common::names::process_word;

use crate::decide::settings;
use crate::fetch::{self, read_kernel_word};
use crate::names::NAMES;

/// Both `VM_EXEC` and `PROT_EXEC`.
const EXECUTABLE: u64 = 4;

#[inline(always)]
fn mark_stale() -> Option<()> {
    let changed_at = NAMES.get_ptr_mut(process_word(fetch::task_ids(settings())?.0, 0))?;
    // SAFETY: the pointer is to an entry of the map, and the helper has no preconditions.
    unsafe { changed_at.write_volatile(bpf_ktime_get_ns().max(changed_at.read_volatile())) };
    Some(())
}

/// On the return of the function that writes the record.
#[inline(always)]
fn after_record(arguments: *const u64) -> Option<()> {
    // SAFETY: the context holds the function's arguments, and the first is the mapping.
    let mapping = unsafe { arguments.read() };
    let flags = read_kernel_word(mapping + settings().mapping_flags_offset)?;
    if flags & EXECUTABLE != 0 { mark_stale() } else { None }
}

/// On each release of an address space's lock. The system call tells whether code can have been
/// mapped under it. Those of 32-bit tasks are numbered differently, and all count.
#[inline(always)]
fn after_unlock(_: *const u64) -> Option<()> {
    // SAFETY: the helpers have no preconditions.
    let registers = unsafe { bpf_task_pt_regs(bpf_get_current_task_btf()) } as u64;
    let register = |offset: u64| read_kernel_word(registers + offset);
    let (sets_protection, always_maps, protection_offset) = match settings().architecture {
        Architecture::X86_64 => {
            let call = register(120)?;
            // mmap, mprotect and pkey_mprotect; then shmat, execve, remap_file_pages and execveat.
            (
                matches!(call, 9 | 10 | 329),
                matches!(call, 30 | 59 | 216 | 322) || register(136)? as u16 == 0x23,
                96,
            )
        }
        Architecture::Aarch64 => {
            let call = register(280)? as u32;
            (
                matches!(call, 222 | 226 | 288),
                matches!(call, 196 | 221 | 234 | 281) || register(264)? & 0x10 != 0,
                16,
            )
        }
    };
    if always_maps || sets_protection && register(protection_offset)? & EXECUTABLE != 0 {
        mark_stale()
    } else {
        None
    }
}

// The kernel skips a program while another run of it is preempted on the same CPU. With two of
// each, a mapping goes unnoticed only if both are preempted at once.
macro_rules! hooks {
    ($($section:literal $name:ident $body:ident;)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        fn $name(arguments: *const u64) -> u32 {
            $body(arguments);
            0
        }
    )*};
}

hooks! {
    "fexit" after_record_1 after_record;
    "fexit" after_record_2 after_record;
    "raw_tp" after_unlock_1 after_unlock;
    "raw_tp" after_unlock_2 after_unlock;
}
