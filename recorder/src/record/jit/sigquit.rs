//! Checks that a process is certain to treat SIGQUIT as a request to start its JVM attach listener.
//! Any other process would print a thread dump, or exit.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use object::{Object, ObjectSymbol};

use crate::format::Pid;
use crate::format::side_band::map_bits;
use crate::host::procfs;
use crate::host::root::Root;
use crate::symbols::image::{Image, MAX_SEARCHED_SYMBOLS, reopen_regular};
use crate::symbols::jit::Runtime;

const MAX_COUNTERS_BYTES: u64 = 2 << 20;
const MAX_DATA_BYTES: u64 = 1 << 20;
/// A library that imports one of these may install its own SIGQUIT handler.
const HANDLER_SETTERS: [&str; 5] = ["sigaction", "signal", "__sysv_signal", "bsd_signal", "sigset"];

/// The paths of the files that a process maps, each with whether the mapping is executable.
fn mapped_files(pid: Pid) -> BTreeSet<(PathBuf, bool)> {
    let maps = procfs::maps(&procfs::threads(pid)).unwrap_or_default();
    let mappings = maps.split(|&byte| byte == b'\n').filter_map(|it| procfs::parse_map(it, pid));
    let files = mappings.filter(|it| it.path.starts_with(b"/") && !it.path.starts_with(b"//"));
    files.map(|it| (OsStr::from_bytes(it.path).into(), it.is_executable())).collect()
}

fn is_libjvm((path, is_code): &&(PathBuf, bool)) -> bool {
    *is_code && Runtime::of_binary(path.as_os_str().as_bytes()) == Some(Runtime::Java)
}

pub fn has_jvm(pid: Pid) -> bool {
    mapped_files(pid).iter().any(|file| is_libjvm(&file))
}

/// Succeeds if SIGQUIT is safe to send. Otherwise the error says why it may not be. `trigger` is
/// the name of the file that goes with the signal.
pub fn starts_listener(pid: Pid, trigger: &str) -> Result<()> {
    let files = mapped_files(pid);
    let root = Root::of(pid).context("its files are out of reach")?;
    let open = |path: &Path| reopen_regular(&root.locate(path).ok()?).ok();
    // The library is HOME/lib/server/libjvm.so.
    let library = &files.iter().find(is_libjvm).context("it has ended")?.0;
    let home = library.ancestors().nth(3);
    let program = std::fs::read_link(format!("/proc/{}/exe", pid.0)).unwrap_or_default();
    let home = home
        .filter(|home| program.parent() == Some(&home.join("bin")))
        .context("it is a program that embeds a JVM, and may have its own use for SIGQUIT")?;
    let image = open(library).and_then(|file| Image::new(&file));
    ensure!(
        image.is_some_and(|it| memmem::find(it.bytes(), b"Compiler.perfmap\0").is_some()),
        "its library is gone, or is not of HotSpot 17 or later"
    );

    let is_counters = |path: &&PathBuf| path.to_string_lossy().contains("/hsperfdata_");
    let counters = files.iter().map(|(path, _)| path).filter(is_counters).find_map(|it| open(it));
    let allows_attaching = match counters {
        Some(counters) => allows_attaching_by_counters(counters),
        None => allows_attaching_by_flag(pid),
    };
    ensure!(
        allows_attaching.context("it cannot be told whether it allows attaching")?,
        "it forbids attaching"
    );

    for (path, _) in files.iter().filter(|(path, is_code)| *is_code && !path.starts_with(home)) {
        let may_set_handlers = open(path).is_none_or(|file| imports_handler_setter(&file));
        ensure!(!may_set_handlers, "{} may have taken SIGQUIT over", path.display());
    }

    let status = procfs::status(pid.main_thread()).context("it has ended")?;
    let is_dispatcher = |tid| procfs::thread_name(tid).is_some_and(|it| it == b"Signal Dispatch");
    ensure!(
        status.caught_signals & 1 << (libc::SIGQUIT - 1) != 0
            && procfs::threads(pid).into_iter().any(is_dispatcher),
        "it does not handle SIGQUIT"
    );
    ensure!(procfs::stat(pid.main_thread()).is_some_and(|it| !it.is_stopped), "it is stopped");
    // The JVM looks for the trigger in its working directory first, and gives up if the file there
    // has the wrong owner.
    let in_working_dir = PathBuf::from(format!("/proc/{}/cwd/{trigger}", pid.0));
    let is_foreign = |it: std::fs::Metadata| ![0, status.effective.user].contains(&it.uid());
    ensure!(
        !in_working_dir.metadata().is_ok_and(is_foreign),
        "its working folder has another user's {trigger}"
    );
    Ok(())
}

/// Reads the `hsperfdata` file, in which HotSpot publishes its counters. The value of a text
/// counter directly follows its name.
fn allows_attaching_by_counters(file: File) -> Option<bool> {
    const NAME: &[u8] = b"sun.rt.jvmCapabilities\0";
    let mut bytes = Vec::new();
    file.take(MAX_COUNTERS_BYTES).read_to_end(&mut bytes).ok()?;
    match bytes.get(memmem::find(&bytes, NAME)? + NAME.len())? {
        b'0' => Some(false),
        b'1' => Some(true),
        _ => None,
    }
}

/// For a JVM without an `hsperfdata` file, as when its user has no name: reads the flag
/// `DisableAttachMechanism` from its memory. Each entry in HotSpot's table of flags starts with the
/// address of the value, followed by the address of the name.
fn allows_attaching_by_flag(pid: Pid) -> Option<bool> {
    let memory = File::open(format!("/proc/{}/mem", pid.0)).ok()?;
    let read = |address: u64, len: usize| {
        let mut bytes = vec![0; len];
        memory.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    };
    let maps = procfs::maps(&procfs::threads(pid))?;
    let mappings = maps.split(|&byte| byte == b'\n').filter_map(|it| procfs::parse_map(it, pid));
    let data = mappings
        .filter(|it| Runtime::of_binary(it.path) == Some(Runtime::Java))
        .find(|it| it.protection & map_bits::WRITE != 0)?;
    let bytes = read(data.start, data.len.min(MAX_DATA_BYTES) as usize)?;
    let words = Vec::from_iter(bytes.as_chunks().0.iter().map(|&it| u64::from_ne_bytes(it)));
    const NAME: &[u8] = b"DisableAttachMechanism\0";
    let is_name = |address| read(address, NAME.len()).is_some_and(|it| it == NAME);
    let &[value, _] = words.array_windows().find(|&&[_, name]| name != 0 && is_name(name))?;
    match read(value, 1)?[..] {
        [0] => Some(true),
        [1] => Some(false),
        _ => None,
    }
}

fn imports_handler_setter(library: &File) -> bool {
    let Some(image) = Image::new(library) else { return true };
    image.elf().is_none_or(|elf| {
        let mut imports =
            elf.dynamic_symbols().take(MAX_SEARCHED_SYMBOLS).filter(|it| it.is_undefined());
        imports.any(|it| it.name().is_ok_and(|name| HANDLER_SETTERS.contains(&name)))
    })
}
