//! A piece of generated code: a compiled method, or some stubs.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::layout::{BlobLayout, Layout, Parts};
use super::memory::{Bytes, Process, Stream};
use super::methods::Method;
use crate::format::until_nul;

const MAX_NAME_BYTES: u64 = 64;
const PLACE_BYTES: usize = 16;
/// Far more than HotSpot's limits on inlining allow.
pub const MAX_INLINED: usize = 256;

/// A method of a blob, which is read once a frame needs it.
pub struct Inlined {
    pub address: u64,
    pub method: Option<Arc<Method>>,
}

/// A frame that the source has: a method, at a bytecode.
#[derive(Clone, Copy)]
pub struct Scope {
    /// The key of the scope that this is inlined into, or 0.
    pub caller: u32,
    /// An index into [`Compiled::methods`].
    pub method: u32,
    pub bytecode: u32,
}

pub struct Compiled {
    /// The first is the method itself.
    pub methods: Vec<Inlined>,
    /// The offset in the code of each safepoint and of each call's return, with the key of its scope.
    pub places: Vec<(u32, u32)>,
    pub scopes: HashMap<u32, Scope>,
    /// A frame that is to be deoptimised returns to one of these, and keeps its true return address at
    /// this offset.
    pub deopt_handlers: [u64; 2],
    pub original_pc: u64,
}

pub enum Kind {
    Compiled(Compiled),
    Stub(Arc<Method>),
}

pub struct Blob {
    pub addresses: Range<u64>,
    pub identity: Identity,
    pub code_start: u64,
    pub code: Bytes,
    /// Including the return address. 0 if it has no fixed frame.
    pub frame_bytes: u64,
    /// The offset in the code from which on the frame is set up.
    pub frame_complete: u64,
    pub kind: Kind,
}

/// What tells a blob from another at its address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Identity([u64; 4]);

impl Identity {
    /// For a stub, the last two are some of its first bytes.
    pub fn of(header: &Bytes, at: &BlobLayout) -> Option<Self> {
        Some(Self([
            header.word(at.name)?,
            header.int(at.size)?,
            header.word(at.method)?,
            header.int(at.compile_id)?,
        ]))
    }
}

impl Blob {
    pub fn read(process: &Process, layout: &Layout, start: u64, header: &Bytes) -> Option<Self> {
        let at = &layout.blob;
        let (code_start, code_end) = match at.parts {
            Parts::Together { code_begin, code_end, .. } => {
                (header.word(code_begin)?, header.word(code_end)?)
            }
            Parts::Apart { code_offset, data_offset, .. } => {
                (start + header.int(code_offset)?, start + header.int(data_offset)?)
            }
        };
        let addresses = start..start + header.int(at.size)?;
        (addresses.start < code_start && code_end <= addresses.end).then_some(())?;
        let name = process.bytes(header.word(at.name)?, MAX_NAME_BYTES)?;
        let kind = match until_nul(&name.0) {
            b"nmethod" | b"native nmethod" => {
                Kind::Compiled(Compiled::read(process, layout, start, header)?)
            }
            name => Kind::Stub(Method::stub(
                str::from_utf8(name).ok().filter(|it| !it.is_empty())?.into(),
            )),
        };
        Some(Self {
            addresses,
            identity: Identity::of(header, at)?,
            code_start,
            code: process.between(code_start, code_end)?,
            frame_bytes: Some(8 * header.int(at.frame_words)?)
                .filter(|&it| it < 1 << 20)
                .unwrap_or(0),
            // It is a short or an int, and -1 if the frame is never set up.
            frame_complete: header.short(at.frame_complete)?,
            kind,
        })
    }

    pub fn bytes(&self) -> usize {
        let tables = match &self.kind {
            Kind::Compiled(it) => {
                size_of_val(&it.methods[..])
                    + size_of_val(&it.places[..])
                    + 20 * it.scopes.capacity()
            }
            Kind::Stub(stub) => stub.bytes(),
        };
        2 * size_of::<Self>() + self.code.0.len() + tables
    }

    pub fn compiled(&self) -> Option<&Compiled> {
        if let Kind::Compiled(compiled) = &self.kind { Some(compiled) } else { None }
    }

    /// `None` for an address outside the code.
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        address.checked_sub(self.code_start).filter(|&it| it <= self.code.0.len() as u64)
    }
}

impl Compiled {
    fn read(process: &Process, layout: &Layout, start: u64, header: &Bytes) -> Option<Self> {
        let at = &layout.blob;
        let inside = |offset| Some(start + header.int(offset)?);
        let (metadata, scopes, places, deopt_handlers) = match at.parts {
            Parts::Together { metadata, scopes_begin, end_of_places, deopt_handlers, .. } => {
                let (scopes, places) = (header.word(scopes_begin)?, inside(at.places)?);
                let handlers = deopt_handlers.map(|it| header.word(it).unwrap_or(0));
                (
                    inside(metadata)?..scopes,
                    scopes..places,
                    places..inside(end_of_places)?,
                    handlers,
                )
            }
            Parts::Apart {
                mutable,
                mutable_size,
                relocation_size,
                immutable,
                immutable_size,
                scopes_offset,
                deopt_handlers,
                ..
            } => {
                let within = |table, offset| header.word(table)?.checked_add(header.int(offset)?);
                let scopes = within(immutable, scopes_offset)?;
                (
                    within(mutable, relocation_size)?..within(mutable, mutable_size)?,
                    scopes..within(immutable, immutable_size)?,
                    within(immutable, at.places)?..scopes,
                    deopt_handlers.map(|it| inside(it).unwrap_or(0)),
                )
            }
        };
        let mut compiled = Self {
            methods: vec![Inlined { address: header.word(at.method)?, method: None }],
            places: Vec::new(),
            scopes: HashMap::default(),
            deopt_handlers,
            original_pc: header.int(at.original_pc)?,
        };
        // The wrapper of a native method has no tables.
        if !places.is_empty() {
            let [metadata, scopes, places] =
                [metadata, scopes, places].map(|it| process.between(it.start, it.end));
            compiled.decode(&metadata?, &scopes?, &places?, layout.excess)?;
        }
        Some(compiled)
    }

    /// A scope's key is its offset in their table. It starts with its caller's key, the position of its
    /// method in the metadata, and its bytecode, both counted from 1.
    fn decode(
        &mut self,
        metadata: &Bytes,
        scopes: &Bytes,
        places: &Bytes,
        excess: u8,
    ) -> Option<()> {
        let mut indexes = HashMap::from_iter([(self.methods[0].address, 0)]);
        for place in places.0.as_chunks::<PLACE_BYTES>().0 {
            let [offset, mut key, ..]: [u32; 4] = zerocopy::transmute!(*place);
            // The table starts and ends with a place that has no scope.
            if key != 0 {
                self.places.push((offset, key));
            }
            while key != 0 && !self.scopes.contains_key(&key) {
                let mut stream = Stream { rest: scopes.0.get(key as usize..)?, excess };
                let (caller, position, bytecode) =
                    (stream.unsigned()?, stream.unsigned()?, stream.unsigned()?);
                // A caller comes first, so there is no cycle.
                (caller < key).then_some(())?;
                let address = metadata.word(8 * u64::from(position.checked_sub(1)?))?;
                let method = *indexes.entry(address).or_insert_with(|| {
                    self.methods.push(Inlined { address, method: None });
                    self.methods.len() as u32 - 1
                });
                self.scopes
                    .insert(key, Scope { caller, method, bytecode: bytecode.saturating_sub(1) });
                key = caller;
            }
        }
        self.places.shrink_to_fit();
        self.places.is_sorted_by_key(|it| it.0).then_some(())
    }

    /// The first place at or after an offset.
    pub fn place_from(&self, offset: u64) -> Option<(u64, u32)> {
        let &(found, key) =
            self.places.get(self.places.partition_point(|it| u64::from(it.0) < offset))?;
        Some((found.into(), key))
    }
}
