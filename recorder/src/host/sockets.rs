//! Asks the kernel who owns a TCP socket of this network namespace.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NO_COOKIE: [u32; 2] = [u32::MAX; 2];
/// The loopback device's index, which is the same in every network namespace. Sockets that are
/// bound to no device match it too.
const LOOPBACK_DEVICE: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub user: u32,
    /// The socket's inode, as in the link `socket:[INODE]` under /proc/PID/fd.
    pub inode: u64,
}

/// The two ways to look a socket up.
#[derive(Clone, Copy, Debug)]
pub enum SocketTable {
    /// One lookup in a hash table, but the kernel may lack its module, `tcp_diag`.
    Netlink,
    /// A walk over every socket.
    Procfs,
}

impl SocketTable {
    /// Chooses netlink if it finds the socket that is known to listen at `listener`, and otherwise
    /// /proc.
    pub fn for_listener(listener: SocketAddr) -> Self {
        match by_netlink(listener, SocketAddr::new(listener.ip(), 0)) {
            Ok(Some(_)) => Self::Netlink,
            _ => Self::Procfs,
        }
    }

    /// The owner of the socket at `near` that is connected to `far`. `None` if there is none, or
    /// if it was closed: the kernel then keeps it for a while, and shows it as root's.
    pub fn owner(self, near: SocketAddr, far: SocketAddr) -> io::Result<Option<Owner>> {
        let [near, far] = [near, far].map(canonical);
        let found = match self {
            Self::Netlink => by_netlink(near, far)?,
            Self::Procfs => by_procfs(near, far)?,
        };
        Ok(found.filter(|owner| owner.inode != 0))
    }
}

/// Turns an IPv4-mapped address into plain IPv4, since an IPv6 socket can be connected over IPv4.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// `nlmsghdr`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// `inet_diag_sockid`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    device: u32,
    cookie: [u32; 2],
}

/// `inet_diag_req_v2`, after its header.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    header: Header,
    family: u8,
    protocol: u8,
    extensions_and_padding: [u8; 2],
    states: u32,
    id: SocketId,
}

/// `inet_diag_msg`, after its header.
#[derive(FromBytes)]
#[repr(C)]
struct Answer {
    header: Header,
    _family_state_and_timer: [u8; 4],
    id: SocketId,
    _expiry_and_queues: [u32; 3],
    user: u32,
    inode: u32,
}

fn by_netlink(near: SocketAddr, far: SocketAddr) -> io::Result<Option<Owner>> {
    let [near, far] = [near, far].map(canonical);
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    };
    let request = Request {
        header: Header {
            len: size_of::<Request>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            sequence_and_port: [0; 2],
        },
        family: if near.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions_and_padding: [0; 2],
        states: u32::MAX,
        id: SocketId {
            ports: [near.port().into(), far.port().into()],
            addresses: [padded(near), padded(far)],
            device: LOOPBACK_DEVICE,
            cookie: NO_COOKIE,
        },
    };
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    // The kernel answers before `send` returns.
    rustix::net::send(&socket, request.as_bytes(), SendFlags::empty())?;
    let mut bytes = [0; size_of::<Answer>()];
    rustix::net::recv(&socket, &mut bytes, RecvFlags::DONTWAIT)?;
    let answer: Answer = zerocopy::transmute!(bytes);
    // Without such a connection, the kernel answers with an error, or with a listener at `near`.
    let is_found = answer.header.kind == SOCK_DIAG_BY_FAMILY && answer.id.ports == request.id.ports;
    Ok(is_found.then_some(Owner { user: answer.user, inode: answer.inode.into() }))
}

fn by_procfs(near: SocketAddr, far: SocketAddr) -> io::Result<Option<Owner>> {
    for table in ["tcp", "tcp6"] {
        let file = match File::open(format!("/proc/thread-self/net/{table}")) {
            Err(error) if table == "tcp6" && error.kind() == io::ErrorKind::NotFound => break,
            file => file?,
        };
        for line in BufReader::new(file).lines() {
            if let Some((ends, owner)) = parse_line(&line?)
                && ends == [near, far]
            {
                return Ok(Some(owner));
            }
        }
    }
    Ok(None)
}

fn parse_line(line: &str) -> Option<([SocketAddr; 2], Owner)> {
    let columns = Vec::from_iter(line.split_whitespace());
    let [_, near, far, _, _, _, _, user, _, inode, ..] = columns[..] else { return None };
    let owner = Owner { user: user.parse().ok()?, inode: inode.parse().ok()? };
    Some(([parse_address(near)?, parse_address(far)?], owner))
}

/// Each four bytes of the address are printed as a number, in the machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (digits, port) = text.split_once(':')?;
    let words = u128::from_str_radix(digits, 16).ok()?;
    let mut bytes = words.to_be_bytes();
    bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    let address = match digits.len() {
        8 => IpAddr::V4(Ipv4Addr::from(*bytes.last_chunk::<4>()?)),
        _ => IpAddr::from(bytes).to_canonical(),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_client_has_an_owner_until_it_is_closed() {
        for (listen_ip, dialled) in [("127.0.0.1", "127.0.0.1"), ("127.0.0.9", "::ffff:127.0.0.9")]
        {
            let listener = TcpListener::bind((listen_ip, 0)).unwrap();
            let server = listener.local_addr().unwrap();
            for table in [SocketTable::for_listener(server), SocketTable::Procfs] {
                let client = TcpStream::connect((dialled, server.port())).unwrap();
                let (_accepted, peer) = listener.accept().unwrap();
                let user = rustix::process::geteuid().as_raw();
                let owner = Owner { user, inode: rustix::fs::fstat(&client).unwrap().st_ino };
                assert_eq!(table.owner(peer, server).unwrap(), Some(owner), "{table:?}");
                drop(client);
                assert_eq!(table.owner(peer, server).unwrap(), None, "{table:?}");
                let unconnected = SocketAddr::new(peer.ip(), 1);
                assert_eq!(table.owner(server, unconnected).unwrap(), None, "{table:?}");
            }
        }
    }

    #[test]
    fn addresses_are_read_as_the_kernel_prints_them() {
        let texts = ["0100007F:1940", "00000000000000000000000001000000:0050"];
        let addresses = texts.map(|text| parse_address(text).unwrap().to_string());
        assert_eq!(addresses, ["127.0.0.1:6464", "[::1]:80"]);
    }
}
