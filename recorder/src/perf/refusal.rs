//! Turns the kernel's error numbers into a cause and a remedy.

use anyhow::{Error, anyhow};
use rustix::io::Errno;
use rustix::process::{Resource, geteuid, getrlimit};
use rustix::thread::CapabilitySet;

use super::event::Subject;
use crate::format::attr::{Attr, Flags, SampleType, pmu};
use crate::host::limits::kernel_setting;
use crate::host::privileges::{is_capable, remedy, sudo};
use crate::text::byte_size;

/// Advice on how to get the capabilities. A later setcap replaces an earlier one, so the advice
/// always grants all that recording needs.
fn grant() -> String {
    if geteuid().is_root() {
        return remedy(if paranoid_level() > 2 {
            "CAP_SYS_ADMIN"
        } else {
            "CAP_BPF and CAP_PERFMON"
        });
    }
    let program = std::env::current_exe().unwrap_or_else(|_| "recorder".into());
    let extra = if paranoid_level() > 2 { ",cap_sys_admin" } else { "" };
    format!(
        "run it with sudo, or grant the rights once: sudo setcap \
         cap_bpf,cap_perfmon,cap_syslog{extra}+ep {}",
        program.display()
    )
}

pub fn paranoid_level() -> i32 {
    kernel_setting("perf_event_paranoid").unwrap_or(2)
}

/// Explains that `what` needs perf_event_paranoid at `highest_allowed` or lower. `None` if the
/// setting does not stand in the way.
fn paranoid(what: &str, highest_allowed: i32) -> Option<String> {
    let level = paranoid_level();
    // Levels above 2 are a Debian and Ubuntu addition, which CAP_PERFMON may not lift.
    let (capability, name) = match level {
        3.. => (CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN"),
        _ => (CapabilitySet::PERFMON, "CAP_PERFMON"),
    };
    (level > highest_allowed && !is_capable(capability)).then(|| {
        format!(
            "kernel.perf_event_paranoid is {level}, and {what} needs {highest_allowed} or lower, or {}\n  \
             {}, or lower the setting: {}sysctl kernel.perf_event_paranoid={highest_allowed}", name, grant(), sudo()
        )
    })
}

/// Explains why not even a dummy event on the recorder's own thread could be opened.
pub fn any_event(errno: Errno) -> Error {
    anyhow!(match errno {
        Errno::ACCESS | Errno::PERM => paranoid("any profiling", 2).unwrap_or_else(|| {
            "a seccomp or security policy forbids perf_event_open\n  in a container, allow that \
             system call, as `docker run --cap-add PERFMON --cap-add BPF` does"
                .into()
        }),
        Errno::NOSYS =>
            "this kernel has no perf events; use one built with CONFIG_PERF_EVENTS".into(),
        Errno::INVAL => "the kernel cannot stamp samples with that clock; try -k monotonic".into(),
        _ => format!("perf_event_open failed: {errno}"),
    })
}

pub fn event(name: &str, attr: &Attr, subject: Subject, errno: Errno) -> Error {
    let cause = match errno {
        Errno::ACCESS | Errno::PERM => permission(attr, subject),
        Errno::NOENT if matches!(subject, Subject::Cgroup(_)) && attr.kind == pmu::SOFTWARE => {
            "its cgroup has no perf_event controller; use -a with a filter on `cgroup` instead".into()
        }
        Errno::NOENT | Errno::NODEV | Errno::NXIO => {
            "this machine has no such counter; virtual machines often have none\n  use a software event, such as -e cpu-clock".into()
        }
        Errno::OPNOTSUPP if attr.precision() > 0 => "the PMU is not that precise; use fewer `p` modifiers, or `:P`".into(),
        Errno::OPNOTSUPP => "its PMU cannot take samples with these options; use another event".into(),
        Errno::NOSPC if attr.kind == pmu::BREAKPOINT => "no debug register is free; watch fewer addresses".into(),
        Errno::INVAL if attr.kind == pmu::BREAKPOINT => {
            "the CPU cannot watch that; align the address to the length, and on x86 use `rw` for `r`".into()
        }
        Errno::INVAL => "the kernel rejects it: its PMU may only count, or may lack a term, modifier, \
                         register or clock that was asked for, or the group is too large\n  \
                         try the event alone, without modifiers".into(),
        Errno::BUSY => "another user holds its PMU exclusively; try again when they are done".into(),
        Errno::MFILE | Errno::NFILE => "too many open files; raise the limit with `ulimit -n`".into(),
        _ => format!("perf_event_open failed: {errno}"),
    };
    anyhow!("cannot open the event `{name}`: {cause}")
}

fn permission(attr: &Attr, subject: Subject) -> String {
    let needs = [
        (matches!(subject, Subject::Everyone | Subject::Cgroup(_)), "recording whole CPUs", 0),
        (attr.kind == pmu::TRACEPOINT, "recording a tracepoint", -1),
        (attr.samples(SampleType::PHYS_ADDR), "recording physical addresses", 1),
        (!attr.has(Flags::EXCLUDE_KERNEL), "sampling the kernel", 1),
    ];
    let by_setting =
        needs.iter().filter(|need| need.0).find_map(|&(_, what, level)| paranoid(what, level));
    by_setting.unwrap_or_else(|| match subject {
        Subject::Thread(tid) if !is_capable(CapabilitySet::PERFMON) => format!(
            "permission denied: thread {} is not yours to trace, so it needs CAP_PERFMON\n  {}",
            tid.0,
            grant()
        ),
        _ => format!("permission denied; {}", remedy("CAP_SYS_ADMIN")),
    })
}

pub fn locked_memory(ring_size: &str) -> Error {
    let limit = getrlimit(Resource::Memlock).current.map_or("unlimited".into(), byte_size);
    let allowance = kernel_setting::<u64>("perf_event_mlock_kb").unwrap_or(0);
    anyhow!(
        "rings of {ring_size} for each CPU exceed the locked memory allowed: {allowance} KiB for each \
         CPU (kernel.perf_event_mlock_kb) and {limit} more (RLIMIT_MEMLOCK)\n  \
         pass a smaller -m, raise `ulimit -l`, or {}",
        remedy("CAP_IPC_LOCK")
    )
}

pub fn ebpf_privilege(what: &str) -> Error {
    anyhow!("{what} runs in the kernel, which needs CAP_BPF and CAP_PERFMON\n  {}", grant())
}

pub fn probe(errno: Errno) -> Error {
    match errno {
        Errno::ACCESS | Errno::PERM => {
            anyhow!("this kernel wants CAP_SYS_ADMIN for that; {}", remedy("that capability"))
        }
        Errno::MFILE | Errno::NFILE => {
            anyhow!("too many open files; raise the limit with `ulimit -n`")
        }
        _ => anyhow!(
            "the kernel refused ({errno}); try another function, such as one of its callers"
        ),
    }
}

pub fn program(event: &str) -> String {
    format!(
        "the kernel refused the program for `{event}`; it needs Linux 5.10 with CONFIG_BPF_EVENTS, no \
         user namespace, seccomp or lockdown policy in the way, and before 5.11 a high `ulimit -l`"
    )
}
