//! Reads the system call that a thread is in, and the object that it waits on there.

use core::hint::black_box;

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use recorder_common::kernel::Architecture;
use recorder_common::labels::object::{Socket, SystemCall, argument};
use recorder_common::labels::{MAX_TEXT_BYTES, Origin, Workspace, kind};
use recorder_common::waits::State;

use super::text::read_text;
use super::{label_settings, open_entry, put_number, tables, word, workspace_for};
use crate::decide::settings;
use crate::fetch::read_user_word;

const FILE_TYPE: u64 = 0o170000;
const SOCKET: u64 = 0o140000;
const FIFO: u64 = 0o010000;
const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// The most directories and mounts that a path goes through.
const MAX_PATH_STEPS: usize = 64;

// The results of a step towards a path's root.
const GO_ON: u64 = 0;
const DONE: u64 = 1;
const FAILED: u64 = 2;

/// The error is the kind of the entry.
#[inline(always)]
fn system_call(work: &Workspace) -> Result<&'static SystemCall, u8> {
    let architecture = settings().architecture;
    let register =
        |x86_64, aarch64| word(work.thread.registers + architecture.choose(x86_64, aarch64));
    // The number is -1 if an interrupt or an exception has led into the kernel.
    let number = register(120, 280) as i32;
    if work.in_kernel == 0 || work.thread.address_space == 0 || number < 0 {
        return Err(kind::NONE);
    }
    let is_32_bit = match architecture {
        Architecture::X86_64 => register(136, 0) as u16 == 0x23,
        Architecture::Aarch64 => register(0, 264) & 0x10 != 0,
    };
    let call = tables().and_then(|tables| tables.system_calls.get(black_box(number as usize)));
    call.filter(|call| call.name_len != 0 && !is_32_bit).ok_or(kind::UNKNOWN)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn read_system_call(owner: u64) -> u64 {
    let Some(work) = workspace_for(owner, Origin::SystemCall) else { return 0 };
    let Some(entry) = open_entry(work) else { return 0 };
    match system_call(work) {
        Ok(call) => {
            entry.payload[..call.name.len()].copy_from_slice(&call.name);
            entry.header.len = call.name_len;
            kind::TEXT.into()
        }
        Err(kind) => kind.into(),
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn read_object(owner: u64) -> u64 {
    let Some(work) = workspace_for(owner, Origin::Object) else { return 0 };
    let Some(entry) = open_entry(work) else { return 0 };
    if work.state == State::Running as u64 || work.state == State::Preempted as u64 {
        return kind::NONE.into();
    }
    let call = match system_call(work) {
        Ok(call) => call,
        // It may be a page fault on a mapped file.
        Err(_) if work.state == State::Io as u64 && work.thread.address_space != 0 => {
            return kind::UNKNOWN.into();
        }
        Err(kind) => return kind.into(),
    };
    let argument = word(work.thread.registers + 8 * u64::from(call.register));
    let descriptor = match call.object {
        argument::NOTHING => return kind::NONE.into(),
        argument::FUTEX => return put_number(entry, kind::LOCK, argument),
        argument::PATH if argument == 0 => return kind::NONE.into(),
        argument::PATH => return read_text(owner, argument, u64::MAX),
        argument::DESCRIPTOR => Some(argument),
        argument::POLLED
            if word(work.thread.registers + settings().architecture.choose(104, 8)) != 1 =>
        {
            return kind::NONE.into();
        }
        argument::POLLED if work.is_surveyed == 0 => read_user_word(argument),
        _ => None,
    };
    descriptor.map_or(kind::UNKNOWN.into(), |it| read_descriptor(owner, (it as u32).into()))
}

#[inline(always)]
fn read_descriptor(owner: u64, descriptor: u64) -> u64 {
    let Some(work) = workspace_for(owner, Origin::Object) else { return 0 };
    let layout = &label_settings().files;
    let table = word(word(work.thread.task + layout.files) + layout.table);
    if descriptor >= (word(table + layout.descriptor_limit) as u32).into() {
        return kind::UNKNOWN.into();
    }
    // Another thread may have closed it meanwhile.
    let file = word(word(table + layout.descriptors) + 8 * descriptor);
    match word(word(file + layout.inode) + layout.mode) & FILE_TYPE {
        _ if file == 0 => kind::UNKNOWN.into(),
        SOCKET => read_socket(owner, file),
        file_type => read_path(owner, file, (file_type == FIFO).into()),
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_socket(owner: u64, file: u64) -> u64 {
    let Some(entry) = workspace_for(owner, Origin::Object).and_then(open_entry) else { return 0 };
    let layout = &label_settings().files;
    // SAFETY: the payload is larger than a socket, and aligned.
    let socket = unsafe { &mut *entry.payload.as_mut_ptr().cast::<Socket>() };
    entry.header.len = size_of::<Socket>() as u16;
    let sock = word(word(file + layout.private_data) + layout.sock);
    socket.family = word(sock + layout.family) as u16;
    // Only what names the socket is set, so that the calls on sockets of one name add up.
    (socket.inode, socket.peer_port, socket.own_port, socket.address) = (0, 0, 0, [0; _]);
    let (mut address, mut len) = (0, 0);
    if socket.family == AF_INET || socket.family == AF_INET6 && layout.peer_ipv6 != 0 {
        socket.peer_port = word(sock + layout.peer_port) as u16;
        (address, len) = match socket.family {
            AF_INET => (sock + layout.peer_ipv4, 4),
            _ => (sock + layout.peer_ipv6, 16),
        };
        if socket.peer_port == 0 {
            socket.own_port = word(sock + layout.own_port) as u16;
        }
    } else if socket.family == AF_UNIX && layout.unix_peer != 0 {
        let peer = word(sock + layout.unix_peer);
        let of_peer = if peer == 0 { 0 } else { word(peer + layout.unix_address) };
        let bound = if of_peer == 0 { word(sock + layout.unix_address) } else { of_peer };
        if bound != 0 {
            // The name is a `sockaddr_un`, which starts with the family.
            address = bound + layout.unix_name + 2;
            len = (word(bound + layout.unix_name_len) as u32).saturating_sub(2);
        }
    }
    let len = black_box(len).min(socket.address.len() as u32);
    // SAFETY: the buffer has room for `len` bytes, and the helper checks the address.
    unsafe { bpf_probe_read_kernel(socket.address.as_mut_ptr().cast(), len, address as _) };
    socket.address_len = len as u16;
    if len == 0 {
        socket.inode = word(word(file + layout.inode) + layout.inode_number);
    }
    black_box(kind::SOCKET.into())
}

/// The path is built from its end. The cursor holds the directory entry, its mount, and the offset in
/// the payload at which the path so far begins.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_path(owner: u64, file: u64, is_fifo: u64) -> u64 {
    let Some(work) = workspace_for(owner, Origin::Object) else { return 0 };
    let Some(entry) = open_entry(work) else { return 0 };
    let layout = &label_settings().files;
    let name = word(file + layout.directory_entry);
    if is_fifo != 0 && word(name + layout.parent) == name {
        return put_number(
            entry,
            kind::PIPE,
            word(word(file + layout.inode) + layout.inode_number),
        );
    }
    work.cursor = [name, word(file + layout.mount) - layout.visible_part, MAX_TEXT_BYTES as u64];
    let mut outcome = GO_ON;
    for _ in 0..MAX_PATH_STEPS {
        outcome = step_towards_root(owner);
        if outcome != GO_ON {
            break;
        }
    }
    if outcome != DONE {
        return kind::UNKNOWN.into();
    }
    let start = black_box(&*work).cursor[2] as usize % 1024;
    let len = black_box(MAX_TEXT_BYTES.wrapping_sub(start)) % 1024;
    let payload = entry.payload.as_mut_ptr();
    // SAFETY: the payload has room for `len` bytes. The helper copies forwards, so they may overlap.
    unsafe { bpf_probe_read_kernel(payload.cast(), len as u32, payload.add(start).cast()) };
    if len == 0 {
        entry.payload[0] = b'/';
    }
    entry.header.len = len.max(1) as u16;
    kind::TEXT.into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn step_towards_root(owner: u64) -> u64 {
    let Some(work) = workspace_for(owner, Origin::Object) else { return FAILED };
    let Some(entry) = open_entry(work) else { return FAILED };
    let layout = &label_settings().files;
    let (name, mount) = (work.cursor[0], work.cursor[1]);
    if name == word(mount + layout.mount_root) {
        let parent = word(mount + layout.mount_parent);
        (work.cursor[0], work.cursor[1]) = (word(mount + layout.mount_point), parent);
        return if parent == mount { DONE } else { GO_ON };
    }
    let len = word(name + layout.name_len) as u8;
    let Some(start) = work.cursor[2].checked_sub(u64::from(len) + 1) else { return FAILED };
    let start = black_box(start) as usize % 1024;
    entry.payload[start] = b'/';
    let (room, text) = (&raw mut entry.payload[start + 1], word(name + layout.name));
    // SAFETY: the payload has room for any name after any such start.
    unsafe { bpf_probe_read_kernel(room.cast(), len.into(), text as _) };
    let parent = word(name + layout.parent);
    // A file that is in no directory, such as `[eventpoll]`, has only a name.
    (work.cursor[0], work.cursor[2]) = (parent, start as u64 + u64::from(parent == name));
    if parent == name { DONE } else { GO_ON }
}
