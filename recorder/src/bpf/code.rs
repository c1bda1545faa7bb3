//! Asks the kernel where it has put the machine code of recorder's programs, since events can take
//! samples there.

#![expect(unsafe_code, reason = "a system call")]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use aya::Ebpf;

use crate::format::side_band::{Encoder, KernelSymbol};

const BPF_OBJ_GET_INFO_BY_FD: libc::c_long = 15;
/// The kernel's limit on the functions of one program.
const MAX_FUNCTIONS: usize = 256;

/// The start of `bpf_prog_info`.
#[repr(C)]
struct Info {
    unused: [u64; 13],
    address_count: u32,
    length_count: u32,
    addresses: u64,
    lengths: u64,
}

#[repr(C)]
struct Request {
    program: u32,
    info_bytes: u32,
    info: u64,
}

/// The address range of each of the program's functions. Empty if the program is not JIT-compiled,
/// or the kernel hides its addresses.
fn functions_of(program: BorrowedFd) -> Vec<Range<u64>> {
    let mut addresses = [0u64; MAX_FUNCTIONS];
    let mut lengths = [0u32; MAX_FUNCTIONS];
    let mut info = Info {
        unused: [0; _],
        address_count: MAX_FUNCTIONS as u32,
        length_count: MAX_FUNCTIONS as u32,
        addresses: addresses.as_mut_ptr() as u64,
        lengths: lengths.as_mut_ptr() as u64,
    };
    let mut request = Request {
        program: program.as_raw_fd() as u32,
        info_bytes: size_of::<Info>() as u32,
        info: &raw mut info as u64,
    };
    // SAFETY: each pointer is to memory of the stated size, which outlives the call. If the call
    // fails, the arrays stay zero.
    unsafe {
        libc::syscall(libc::SYS_bpf, BPF_OBJ_GET_INFO_BY_FD, &raw mut request, size_of::<Request>())
    };
    let functions =
        addresses.into_iter().zip(lengths).filter(|&(start, len)| start != 0 && len != 0);
    functions.map(|(start, len)| start..start + u64::from(len)).collect()
}

/// A name for each function of some loaded programs.
#[derive(Default)]
pub struct ProgramSymbols(Vec<(String, Range<u64>)>);

impl ProgramSymbols {
    pub fn add(&mut self, name: &str, program: BorrowedFd) {
        let functions = functions_of(program).into_iter();
        self.0.extend(functions.map(|code| (format!("bpf_prog_recorder_{name}"), code)));
    }

    /// Adds those of an object's programs that are loaded.
    pub fn add_object(&mut self, ebpf: &Ebpf) {
        for (name, program) in ebpf.programs() {
            program.fd().into_iter().for_each(|fd| self.add(name, fd.as_fd()));
        }
    }

    pub fn put(&self, encoder: &mut Encoder) {
        for (name, code) in &self.0 {
            let (start, len, name) = (code.start, (code.end - code.start) as u32, name.as_bytes());
            encoder.kernel_symbol(&KernelSymbol { start, len, removed: false, name });
        }
    }
}
