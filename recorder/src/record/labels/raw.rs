//! Turns the raw entries of labels into text: locks, sockets and pipes get their names, and text that
//! the kernel could not reach is read from its binary.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashMap;
use recorder_common::labels::object::Socket;
use recorder_common::labels::{MAX_TEXT_BYTES, flag, kind};
use zerocopy::FromBytes;

use crate::format::labels::{Entry, Value};
use crate::format::until_nul;
use crate::label::text::{ELLIPSIS, bytes_to_read, text_in};
use crate::machine::{Mapping, ThreadView};
use crate::symbols::{DsoId, Origin};

/// The cache of locks is emptied at this size.
const MAX_LOCKS: usize = 4096;
/// A variable of at most this size is taken to be one lock, whichever of its words is waited on.
const MAX_LOCK_BYTES: u64 = 64;

#[derive(Default)]
pub struct RawEntries {
    /// The names of the locks at addresses of binaries.
    locks: HashMap<(DsoId, u64), Option<Vec<u8>>>,
}

/// The binaries that an address of data may belong to, each with the address in its own terms. Only
/// their code is known to be mapped, and their data lies on either side of that.
fn binaries_around(thread: &ThreadView, address: u64) -> impl Iterator<Item = (DsoId, u64)> {
    let symbols = &thread.machine.symbols;
    let mappings = thread.process.space.mappings();
    let (below, above) = mappings.split_at(mappings.partition_point(|it| it.start <= address));
    let is_of_binary = |it: &&Mapping| {
        it.is_executable() && matches!(symbols.dso(it.dso).description.origin, Origin::File { .. })
    };
    let nearest = [below.iter().rfind(is_of_binary), above.iter().find(is_of_binary)];
    nearest.into_iter().flatten().filter(|_| !thread.is_stale()).filter_map(move |mapping| {
        thread.note_binary_reachable(mapping);
        let code = mapping.start..mapping.end;
        Some((mapping.dso, symbols.data_address(mapping.dso, &code, mapping.bias, address)?))
    })
}

fn unread_text(thread: &ThreadView, entry: &Entry) -> Option<Vec<u8>> {
    let (address, limit) = (entry.word(0)?, bytes_to_read(entry.word(1)?));
    let read = |(dso, address)| thread.machine.symbols.constant_at(dso, address, limit);
    Some(text_in(&binaries_around(thread, address).find_map(read)?, entry.header))
}

fn socket_name(socket: &Socket) -> Vec<u8> {
    let address = &socket.address[..socket.address.len().min(socket.address_len.into())];
    let ip = <[u8; 4]>::try_from(address).map(IpAddr::from);
    let ip = ip.or_else(|_| <[u8; 16]>::try_from(address).map(IpAddr::from));
    match (i32::from(socket.family), address, ip) {
        (_, [], _) => format!("socket:[{}]", socket.inode).into(),
        (libc::AF_UNIX, [0, name @ ..], _) => [b"unix:@", name].concat(),
        (libc::AF_UNIX, path, _) => [b"unix:", until_nul(path)].concat(),
        (_, _, Ok(ip)) if socket.peer_port != 0 => {
            SocketAddr::new(ip.to_canonical(), u16::from_be(socket.peer_port)).to_string().into()
        }
        _ => format!("*:{}", socket.own_port).into(),
    }
}

impl RawEntries {
    fn lock_name(&mut self, thread: &ThreadView, address: u64) -> Vec<u8> {
        let named = binaries_around(thread, address).find_map(|(dso, address)| {
            let variables = thread.machine.symbols.variables_around(dso, address)?;
            if self.locks.len() == MAX_LOCKS {
                self.locks.clear();
            }
            let look_up = || {
                let (mut name, addresses) = variables.at(address)?;
                name.truncate(MAX_TEXT_BYTES);
                if addresses.end - addresses.start > MAX_LOCK_BYTES {
                    name.extend(format!("+{:#x}", address - addresses.start).bytes());
                }
                Some(name)
            };
            self.locks.entry((dso, address)).or_insert_with(look_up).clone()
        });
        named.unwrap_or_else(|| format!("{address:#x}").into())
    }

    /// Appends an entry to a list, in its finished form.
    pub fn finish(&mut self, thread: &ThreadView, entry: Entry, list: &mut Vec<u8>) {
        let text = match entry.header.kind {
            kind::TEXT if entry.header.flags & flag::CUT != 0 => {
                Some([entry.payload, ELLIPSIS].concat())
            }
            kind::UNREAD => unread_text(thread, &entry),
            kind::LOCK => entry.word(0).map(|address| self.lock_name(thread, address)),
            kind::PIPE => entry.word(0).map(|inode| format!("pipe:[{inode}]").into()),
            kind::SOCKET => Socket::read_from_bytes(entry.payload).ok().map(|it| socket_name(&it)),
            _ => None,
        };
        let value = text.as_deref().map_or(entry.value(), Value::Text);
        value.put(entry.header.label, entry.header.flags & flag::KEY, list);
    }
}
