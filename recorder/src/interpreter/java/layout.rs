//! Reads the tables in which HotSpot describes its structs for debuggers.

use std::cell::RefCell;
use std::ops::Range;

use foldhash::HashMap;

use super::memory::{Bytes, Process};
use crate::interpreter::exports;
use crate::symbols::image::Image;

const MAX_ENTRIES: u64 = 4096;
const MAX_NAME_BYTES: u64 = 256;
const PAGE: u64 = 4096;
/// HotSpot has one code heap, or three.
const MAX_HEAPS: u64 = 8;

/// The variables that lead to the two tables, after a function by which the library is placed.
const SYMBOLS: [&str; 12] = [
    "gHotSpotVMStructs",
    "gHotSpotVMStructEntryArrayStride",
    "gHotSpotVMStructEntryTypeNameOffset",
    "gHotSpotVMStructEntryFieldNameOffset",
    "gHotSpotVMStructEntryIsStaticOffset",
    "gHotSpotVMStructEntryOffsetOffset",
    "gHotSpotVMStructEntryAddressOffset",
    "gHotSpotVMTypes",
    "gHotSpotVMTypeEntryArrayStride",
    "gHotSpotVMTypeEntryTypeNameOffset",
    "gHotSpotVMTypeEntrySizeOffset",
    "JNI_CreateJavaVM",
];

/// One build of libjvm.
pub struct Exports {
    /// The file offset of some code.
    pub anchor: u64,
    /// The address of each variable, less that of the anchor.
    pub distances: [u64; 11],
}

impl Exports {
    pub fn of(image: &Image) -> Option<Self> {
        let [variables @ .., anchor] =
            exports::find(image, SYMBOLS).filter(|_| exports::is_native(image))?;
        let (anchor, mut distances) = (anchor?, [0; _]);
        for (distance, variable) in distances.iter_mut().zip(variables) {
            *distance = variable?.address.wrapping_sub(anchor.address);
        }
        Some(Self { anchor: anchor.offsets(image)?.start, distances })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    /// The process has ended, or has started another program.
    Unreadable,
    /// With the major version.
    Unsupported(u64),
}

/// The offset of each field or the address of each static one, by `Type::field`, and the size of each type.
struct Description(HashMap<String, u64>);

/// Reads whole pages, since the tables have thousands of short names.
struct Pages<'a>(&'a Process, RefCell<HashMap<u64, Bytes>>);

impl Pages<'_> {
    fn byte(&self, address: u64) -> Option<u8> {
        let (mut pages, start) = (self.1.borrow_mut(), address - address % PAGE);
        if !pages.contains_key(&start) && pages.len() < 1024 {
            pages.insert(start, self.0.bytes(start, PAGE)?);
        }
        Some(pages.get(&start)?.0[(address % PAGE) as usize])
    }

    fn word(&self, object: u64, offset: u64) -> Option<u64> {
        let start =
            object.checked_add(offset).filter(|it| it.is_multiple_of(4) && *it < 1 << 63)?;
        (0..8)
            .rev()
            .try_fold(0, |word, index| Some(word << 8 | u64::from(self.byte(start + index)?)))
    }

    /// The text that a field points to. `None` for a null pointer.
    fn text(&self, object: u64, offset: u64) -> Option<String> {
        let start = self.word(object, offset).filter(|&it| it != 0)?;
        let bytes = (start..start.saturating_add(MAX_NAME_BYTES)).map_while(|at| self.byte(at));
        Some(bytes.take_while(|&byte| byte != 0).map(char::from).collect())
    }
}

impl Description {
    fn read(process: &Process, exports: &Exports, anchor: u64) -> Option<Self> {
        let (pages, mut values) = (Pages(process, RefCell::default()), [0; 11]);
        for (value, distance) in values.iter_mut().zip(exports.distances) {
            *value = pages.word(anchor.wrapping_add(distance), 0)?;
        }
        let [
            fields,
            stride,
            owner,
            name,
            is_static,
            offset,
            address,
            types,
            type_stride,
            type_name,
            size,
        ] = values;
        let entries = |first: u64, stride: u64| {
            (0..MAX_ENTRIES).map(move |it| first.wrapping_add(stride.wrapping_mul(it)))
        };
        let field = |entry| {
            let key = format!("{}::{}", pages.text(entry, owner)?, pages.text(entry, name)?);
            let is_static = pages.word(entry, is_static)? as u32 != 0;
            Some((key, pages.word(entry, if is_static { address } else { offset })?))
        };
        let kind = |entry| Some((pages.text(entry, type_name)?, pages.word(entry, size)?));
        let all = entries(fields, stride)
            .map_while(field)
            .chain(entries(types, type_stride).map_while(kind));
        Some(Self(all.collect()))
    }

    /// An offset or a size. They are small, so that sums of them cannot overflow.
    fn get(&self, name: &str) -> Option<u64> {
        self.0.get(name).copied().filter(|&it| it < PAGE)
    }

    /// The value of a static field.
    fn value(&self, process: &Process, name: &str) -> Option<u64> {
        process.word(*self.0.get(name)?, 0)
    }
}

/// A range of memory for code. A byte of its map tells how many segments before it a block starts.
pub struct Heap {
    pub addresses: Range<u64>,
    pub map: u64,
    pub segment_bits: u32,
}

/// Where the parts of a compiled method are.
pub enum Parts {
    /// Up to JDK 21, they all follow its header.
    Together {
        code_begin: u64,
        code_end: u64,
        metadata: u64,
        scopes_begin: u64,
        end_of_places: u64,
        deopt_handlers: [u64; 2],
    },
    /// In JDK 25, its tables are allocated apart.
    Apart {
        code_offset: u64,
        data_offset: u64,
        mutable: u64,
        mutable_size: u64,
        relocation_size: u64,
        immutable: u64,
        immutable_size: u64,
        scopes_offset: u64,
        deopt_handlers: [u64; 2],
    },
}

/// The offsets in a `CodeBlob` and an `nmethod`, and in the `HeapBlock` before them.
pub struct BlobLayout {
    pub block_is_used: u64,
    pub block_size: u64,
    pub header_size: u64,
    pub name: u64,
    pub size: u64,
    pub frame_words: u64,
    pub frame_complete: u64,
    pub method: u64,
    pub compile_id: u64,
    pub original_pc: u64,
    pub places: u64,
    pub parts: Parts,
}

/// The offsets on the way from a `Method` to its names.
pub struct MethodLayout {
    pub constant: u64,
    pub constant_size: u64,
    pub words: u64,
    pub flags: u64,
    pub pool: u64,
    pub code_bytes: u64,
    pub name_index: u64,
    pub signature_index: u64,
    pub pool_size: u64,
    pub holder: u64,
    pub file_index: u64,
    pub class_name: u64,
    pub symbol_length: u64,
    pub symbol_text: u64,
}

pub struct Layout {
    /// See [`super::memory::Stream::excess`].
    pub excess: u8,
    pub heaps: Vec<Heap>,
    pub interpreter: Range<u64>,
    /// Where Java code returns to if native code has called it.
    pub entry_return: u64,
    pub blob: BlobLayout,
    pub method: MethodLayout,
}

impl Layout {
    pub fn read(process: &Process, exports: &Exports, anchor: u64) -> Result<Self, Failure> {
        let described = Description::read(process, exports, anchor).ok_or(Failure::Unreadable)?;
        let version = described.value(process, "Abstract_VM_Version::_vm_major_version");
        let version = u64::from(version.ok_or(Failure::Unreadable)? as u32);
        let offsets = blob_layout(&described, version).zip(method_layout(&described));
        let (blob, method) = offsets.ok_or(Failure::Unsupported(version))?;
        let running = || {
            let queue = described.value(process, "AbstractInterpreter::_code")?;
            let start = process.word(queue, described.get("StubQueue::_stub_buffer")?)?;
            let length = process.word(queue, described.get("StubQueue::_buffer_limit")?)? as u32;
            Some(Self {
                excess: (version >= 20).into(),
                heaps: heaps(process, &described)?,
                interpreter: start..start.checked_add(length.into())?,
                entry_return: described
                    .value(process, "StubRoutines::_call_stub_return_address")?,
                blob,
                method,
            })
        };
        running().ok_or(Failure::Unreadable)
    }

    pub fn heap_of(&self, address: u64) -> Option<&Heap> {
        self.heaps.iter().find(|heap| heap.addresses.contains(&address))
    }
}

fn heaps(process: &Process, described: &Description) -> Option<Vec<Heap>> {
    let at = |name| described.get(name);
    let list = described.value(process, "CodeCache::_heaps")?;
    let count = process.word(list, at("GrowableArrayBase::_len")?)? as u32;
    let items = process.word(list, at("GrowableArray<int>::_data")?)?;
    let (low, high) = (at("VirtualSpace::_low_boundary")?, at("VirtualSpace::_high_boundary")?);
    let heap = |index| {
        let (heap, memory) = (process.word(items, 8 * index)?, at("CodeHeap::_memory")?);
        let end = process.word(heap, memory + high).filter(|&end| end < 1 << 62)?;
        Some(Heap {
            addresses: process.word(heap, memory + low)?..end,
            map: process.word(heap, at("CodeHeap::_segmap")? + low)?,
            segment_bits: Some(process.word(heap, at("CodeHeap::_log2_segment_size")?)? as u32)
                .filter(|&it| it < 16)?,
        })
    };
    (0..MAX_HEAPS.min(count.into())).map(heap).collect()
}

fn blob_layout(described: &Description, version: u64) -> Option<BlobLayout> {
    let at = |name| described.get(name);
    let parts = match version {
        17 | 21 => Parts::Together {
            code_begin: at("CodeBlob::_code_begin")?,
            code_end: at("CodeBlob::_code_end")?,
            metadata: at("nmethod::_metadata_offset")?,
            scopes_begin: at("CompiledMethod::_scopes_data_begin")?,
            end_of_places: at("nmethod::_dependencies_offset")?,
            deopt_handlers: [
                at("CompiledMethod::_deopt_handler_begin")?,
                at("CompiledMethod::_deopt_mh_handler_begin")?,
            ],
        },
        25 => Parts::Apart {
            code_offset: at("CodeBlob::_code_offset")?,
            data_offset: at("CodeBlob::_data_offset")?,
            mutable: at("CodeBlob::_mutable_data")?,
            mutable_size: at("CodeBlob::_mutable_data_size")?,
            relocation_size: at("CodeBlob::_relocation_size")?,
            immutable: at("nmethod::_immutable_data")?,
            immutable_size: at("nmethod::_immutable_data_size")?,
            scopes_offset: at("nmethod::_scopes_data_offset")?,
            deopt_handlers: [
                at("nmethod::_deopt_handler_offset")?,
                at("nmethod::_deopt_mh_handler_offset")?,
            ],
        },
        _ => return None,
    };
    Some(BlobLayout {
        block_is_used: at("HeapBlock::Header::_used")?,
        block_size: at("HeapBlock")?,
        header_size: at("nmethod")?,
        name: at("CodeBlob::_name")?,
        size: at("CodeBlob::_size")?,
        frame_words: at("CodeBlob::_frame_size")?,
        frame_complete: at("CodeBlob::_frame_complete_offset")?,
        method: at("nmethod::_method").or(at("CompiledMethod::_method"))?,
        compile_id: at("nmethod::_compile_id")?,
        original_pc: at("nmethod::_orig_pc_offset")?,
        places: at("nmethod::_scopes_pcs_offset")?,
        parts,
    })
}

fn method_layout(described: &Description) -> Option<MethodLayout> {
    let at = |name| described.get(name);
    Some(MethodLayout {
        constant: at("Method::_constMethod")?,
        constant_size: at("ConstMethod")?,
        words: at("ConstMethod::_constMethod_size")?,
        flags: at("ConstMethod::_flags").or(at("ConstMethod::_flags._flags"))?,
        pool: at("ConstMethod::_constants")?,
        code_bytes: at("ConstMethod::_code_size")?,
        name_index: at("ConstMethod::_name_index")?,
        signature_index: at("ConstMethod::_signature_index")?,
        pool_size: at("ConstantPool")?,
        holder: at("ConstantPool::_pool_holder")?,
        file_index: at("ConstantPool::_source_file_name_index")?,
        class_name: at("Klass::_name")?,
        symbol_length: at("Symbol::_length")?,
        symbol_text: at("Symbol::_body")?,
    })
}
