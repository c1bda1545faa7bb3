//! The maps of the programs that sample allocations.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::maps::{HashMap, MapData, RingBuf};
use recorder_common::allocations::{
    AllocationSettings, AllocationState, FREE_RING_BYTES, Free, Operands, site_key,
};
use zerocopy::FromBytes;

use super::{Object, map_array, take_map};
use crate::host::btf::Btf;
use crate::perf::shared::SharedMemory;
use crate::symbols::sites::Site;

const MAX_SITES: u32 = 1024;
/// How many threads can be inside a sampled call of an allocator at once.
const MAX_PENDING: u32 = 4096;
/// See [`AllocationState::sends_all_frees`].
const MAX_BLOCKS: u32 = 1 << 15;

pub fn settings(interval: u64, follows_frees: bool, btf: Option<&Btf>) -> AllocationSettings {
    let inode =
        |btf: &Btf| Some(btf.offset("pid_namespace", "ns")? + btf.offset("ns_common", "inum")?);
    let namespace_inode = btf.and_then(inode).unwrap_or(0);
    AllocationSettings { interval, follows_frees: follows_frees.into(), namespace_inode }
}

pub fn size_maps(object: &mut Object, settings: &AllocationSettings) {
    object.map_sizes.extend([("OPERANDS", MAX_SITES), ("PENDING", MAX_PENDING)]);
    if settings.follows_frees != 0 {
        object.map_sizes.extend([("FREES", FREE_RING_BYTES), ("BLOCKS", MAX_BLOCKS)]);
    }
}

pub struct FreeRing {
    ring: RingBuf<MapData>,
    state: SharedMemory,
}

impl FreeRing {
    pub fn of(ebpf: &mut Ebpf) -> Result<Self> {
        let state = map_array(ebpf, "ALLOCATION_STATE", size_of::<AllocationState>())?;
        Ok(Self { ring: take_map(ebpf, "FREES")?.try_into()?, state })
    }

    pub fn next(&mut self) -> Option<Free> {
        Free::read_from_bytes(&self.ring.next()?).ok()
    }

    /// The counts of lost frees and of unseen returns since the last call.
    pub fn take_losses(&self) -> [u64; 2] {
        [offset_of!(AllocationState, lost_frees), offset_of!(AllocationState, unseen_returns)]
            .map(|offset| self.state.word(offset).swap(0, Ordering::Relaxed))
    }
}

/// Tells the programs where each USDT probe has its arguments.
pub struct OperandTable {
    map: HashMap<MapData, u64, [u8; size_of::<Operands>()]>,
    entries: foldhash::HashMap<u64, Operands>,
    has_cookies: bool,
}

impl OperandTable {
    pub fn of(ebpf: &mut Ebpf, has_cookies: bool) -> Result<Self> {
        let map = take_map(ebpf, "OPERANDS")?.try_into()?;
        Ok(Self { map, entries: Default::default(), has_cookies })
    }

    /// Gives the site's cookie the first tag that does not stand for other operands.
    pub fn publish(&mut self, site: &mut Site, operands: Operands) -> Result<()> {
        let tags = 0..if self.has_cookies { MAX_SITES as u16 } else { 1 };
        let mut keys = tags.map(|tag| (tag, site_key(site.offset, tag.into())));
        let (tag, key) = keys
            .find(|(_, key)| self.entries.get(key).is_none_or(|known| *known == operands))
            .context("before Linux 5.15 its probes cannot be told from another binary's; record fewer programs")?;
        if !self.entries.contains_key(&key) {
            ensure!(
                self.entries.len() < MAX_SITES as usize,
                "the target's samplers have over {MAX_SITES} sites; record fewer programs"
            );
            let bytes: [u8; size_of::<Operands>()] = zerocopy::transmute!(operands);
            self.map.insert(key, bytes, 0)?;
            self.entries.insert(key, operands);
        }
        site.cookie = site.cookie.with_tag(tag);
        Ok(())
    }
}
