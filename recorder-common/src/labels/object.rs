//! What the eBPF programs need to name a system call, and the object that it waits on.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const SYSTEM_CALLS: usize = 512;

/// The values of [`SystemCall::object`]: what the call's argument is.
pub mod argument {
    pub const UNKNOWN: u8 = 0;
    /// The call waits on no single object.
    pub const NOTHING: u8 = 1;
    pub const DESCRIPTOR: u8 = 2;
    pub const FUTEX: u8 = 3;
    pub const PATH: u8 = 4;
    /// An array of `pollfd`, whose length is the second argument.
    pub const POLLED: u8 = 5;
}

#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct SystemCall {
    pub name: [u8; 24],
    /// 0 if the number is not known.
    pub name_len: u16,
    pub object: u8,
    /// The index in `pt_regs` of the argument that has the object.
    pub register: u8,
    pub padding: u32,
}

/// The payload of a [`super::kind::SOCKET`].
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Socket {
    pub inode: u64,
    pub family: u16,
    /// In network order. 0 if the socket has no peer.
    pub peer_port: u16,
    pub own_port: u16,
    /// For a Unix socket: how many bytes of `address` it or its peer is bound to.
    pub address_len: u16,
    /// The peer's IP address, or the path.
    pub address: [u8; 112],
}

/// The byte offsets of the kernel's struct members that lead from a descriptor to its name.
#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FileLayout {
    /// The way from `task_struct` to the array of files, and that array's length.
    pub files: u64,
    pub table: u64,
    pub descriptors: u64,
    pub descriptor_limit: u64,
    /// In `file`.
    pub inode: u64,
    pub mount: u64,
    pub directory_entry: u64,
    pub private_data: u64,
    /// In `inode`.
    pub mode: u64,
    pub inode_number: u64,
    /// In `dentry`.
    pub parent: u64,
    pub name: u64,
    pub name_len: u64,
    /// In `mount`, where `visible_part` is the `vfsmount` that a file points to.
    pub visible_part: u64,
    pub mount_root: u64,
    pub mount_parent: u64,
    pub mount_point: u64,
    /// In `socket`, and then in `sock_common`. The IPv6 address is 0 on a kernel without one.
    pub sock: u64,
    pub family: u64,
    pub peer_port: u64,
    pub own_port: u64,
    pub peer_ipv4: u64,
    pub peer_ipv6: u64,
    /// In `unix_sock`, and then in `unix_address`. All are 0 if Unix sockets are a module.
    pub unix_peer: u64,
    pub unix_address: u64,
    pub unix_name_len: u64,
    pub unix_name: u64,
}
