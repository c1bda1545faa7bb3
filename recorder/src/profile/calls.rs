//! A call graph: functions and the calls between them, added up as samples arrive. Stacks are kept
//! only as a tree of bounded size, so memory grows with the number of distinct calls and not with
//! the length of the recording.

use anyhow::Result;
use foldhash::HashMap;
use recorder_common::waits::State;

use super::cache::AddressCache;
use super::histogram::{Histogram, Weight};
use super::labels::{LabelChoice, LabelSet, Labels};
use super::trim::{self, ALL_HIDDEN, Traits, Trim};
use crate::format::event_kind::SampleRole;
use crate::format::ledger::entry;
use crate::format::record::Mode;
use crate::format::sample::Sample;
use crate::format::{Header, Tid};
use crate::machine::{Machine, ThreadView};
use crate::pipeline::Consumer;
use crate::symbols::{DsoId, Origin, Place, SymbolId, Symbols};
use crate::text::{bracketed, nameless_function};

pub type FunctionId = u32;
/// A branch is a node of the call tree. Its id is the number of its cell in [`CallGraph::tree`].
pub type BranchId = u32;

/// The most branches in the tree. Once it is full, a stack is added to the tree only as far as its
/// branches exist.
pub const MAX_BRANCHES: usize = 1 << 18;

/// The cells of [`CallGraph::total`] and [`CallGraph::calls`] that a frame is added to.
#[derive(Clone, Copy)]
struct Cells {
    total: u32,
    call: Option<u32>,
}

/// A cache for one branch, which spares most frames any hash lookup.
struct Branch {
    cells: Cells,
    recent_callees: [Option<(FunctionId, BranchId)>; 2],
}

/// The call graph of one event. A function that recurs in a stack counts once.
#[derive(Default)]
pub struct CallGraph {
    /// The weight of all samples.
    pub whole: Weight,
    /// For each function, the samples in which it is the leaf.
    pub own: Histogram<FunctionId>,
    /// For each function, the samples that have it anywhere in their stack.
    pub total: Histogram<FunctionId>,
    /// By caller and callee.
    pub calls: Histogram<(FunctionId, FunctionId)>,
    pub instructions: Histogram<Place>,
    /// The call tree. A branch's key is its caller's branch, if it has a caller, and its function.
    pub tree: Histogram<(Option<BranchId>, FunctionId)>,
    /// The functions' own samples in each thread.
    pub by_thread: Histogram<(Tid, FunctionId)>,
    /// The same for each set of labels, if samples have any.
    pub by_labels: Histogram<(LabelSet, FunctionId)>,
    branches: Vec<Branch>,
    stacks_seen: u64,
    /// For each cell of `total` and of `calls`, the latest stack that counted for it.
    last_total: Vec<u64>,
    last_call: Vec<u64>,
}

impl CallGraph {
    /// `stack` is leaf first.
    fn add_stack(&mut self, stack: &[FunctionId], weight: Weight) {
        self.stacks_seen += 1;
        let this_stack = self.stacks_seen;
        let is_first = |last: &mut Vec<u64>, cell: u32| {
            let last_stack = entry(last, cell as usize);
            let is_first = *last_stack != this_stack;
            *last_stack = this_stack;
            is_first
        };
        let mut caller = None;
        let mut parent = None;
        let mut is_in_tree = true;
        for &function in stack.iter().rev() {
            if is_in_tree {
                parent = self.branch(parent, caller, function);
                is_in_tree = parent.is_some();
            }
            let Cells { total, call } = match parent {
                Some(branch) => {
                    self.tree.add_to(branch, weight);
                    self.branches[branch as usize].cells
                }
                None => self.cells(caller, function),
            };
            if is_first(&mut self.last_total, total) {
                self.total.add_to(total, weight);
            }
            if let Some(call) = call
                && is_first(&mut self.last_call, call)
            {
                self.calls.add_to(call, weight);
            }
            caller = Some(function);
        }
    }

    fn cells(&mut self, caller: Option<FunctionId>, function: FunctionId) -> Cells {
        let call = caller.map(|caller| self.calls.cell((caller, function)));
        Cells { total: self.total.cell(function), call }
    }

    /// Finds or adds the branch of `function` under `parent`. `None` if it is new and the tree is
    /// full.
    fn branch(
        &mut self,
        parent: Option<BranchId>,
        caller: Option<FunctionId>,
        function: FunctionId,
    ) -> Option<BranchId> {
        let recent = parent.map_or([None; 2], |it| self.branches[it as usize].recent_callees);
        if let Some((_, branch)) = recent.into_iter().flatten().find(|it| it.0 == function) {
            return Some(branch);
        }
        let key = (parent, function);
        let has_room = self.tree.len() < MAX_BRANCHES;
        let branch = if has_room { self.tree.cell(key) } else { self.tree.find(&key)? };
        if branch as usize == self.branches.len() {
            let cells = self.cells(caller, function);
            self.branches.push(Branch { cells, recent_callees: [None; 2] });
        }
        if let Some(parent) = parent {
            self.branches[parent as usize].recent_callees = [Some((function, branch)), recent[0]];
        }
        Some(branch)
    }
}

pub struct Function {
    pub binary: Vec<u8>,
    /// The symbol's name. Without a symbol, the binary's name in brackets, as in a flame graph.
    pub name: Vec<u8>,
    pub mode: Mode,
    /// Where the function starts, in the latest binary that had it. `None` if it has no symbol.
    pub start: Option<Place>,
    /// Set if this entry stands for a function's time off the CPU in this state. `name` then ends
    /// with the state.
    pub state: Option<State>,
    traits: Traits,
}

/// The call graphs of all events, and their functions. It has its own copies of all names, so the
/// machine is free to evict binaries that are no longer mapped.
#[derive(Default)]
pub struct CallGraphs {
    /// The graph of each event. Events that are shown together all use the graph of the first of
    /// them.
    pub graphs: Vec<CallGraph>,
    functions: Vec<Function>,
    /// The latest name of each thread.
    pub thread_names: HashMap<Tid, Vec<u8>>,
    /// `None` until a sample has labels.
    pub labels: Option<Labels>,
    /// Functions by binary, raw name, mode and offset. The offset tells apart static functions with
    /// the same name.
    ids: HashMap<(Vec<u8>, Vec<u8>, Mode, u64), FunctionId>,
    by_place: HashMap<(Place, Mode), FunctionId>,
    by_address: AddressCache<FunctionId>,
    /// The entries that stand for a function's time off the CPU.
    waits: HashMap<(FunctionId, State), FunctionId>,
    /// A reused buffer for a sample's stack.
    stack: Vec<FunctionId>,
    graph_of_event: Vec<Option<usize>>,
    trim: Trim,
    /// The entry for [`ALL_HIDDEN`].
    placeholder: Option<FunctionId>,
}

impl CallGraphs {
    pub fn new(trim: Trim) -> Self {
        Self { trim, ..Self::default() }
    }

    pub fn function(&self, id: FunctionId) -> &Function {
        &self.functions[id as usize]
    }

    /// An estimate of the memory in use, in units of what one call or one instruction takes.
    pub fn size(&self) -> usize {
        let cells = |graph: &CallGraph| {
            graph.last_call.len()
                + graph.instructions.len()
                + graph.by_thread.len()
                + graph.by_labels.len()
        };
        8 * self.functions.len()
            + 2 * self.thread_names.len()
            + self.by_place.len()
            + self.labels.as_ref().map_or(0, Labels::size)
            + self.graphs.iter().map(cells).sum::<usize>()
    }

    /// Forgets the samples. The functions keep their ids.
    pub fn clear_graphs(&mut self) {
        self.graphs.clear();
    }

    #[inline]
    fn function_at(&mut self, thread: &ThreadView, mode: Mode, address: u64) -> FunctionId {
        let version = thread.version(mode);
        if let Some(id) = self.by_address.get(version, address) {
            return id;
        }
        if mode == Mode::User
            && let Some(mapping) = thread.mapping(mode, address)
        {
            thread.note_binary_reachable(mapping);
        }
        let symbols = &thread.machine.symbols;
        let place = thread.locate(mode, address);
        let symbol = symbols.symbol_at(place);
        let id = self.intern(symbols, place, symbol, mode);
        if symbol.is_some() || !symbols.may_gain_names(place.dso) {
            self.by_address.insert(version, address, id);
        }
        id
    }

    fn intern(
        &mut self,
        symbols: &Symbols,
        at: Place,
        symbol: Option<SymbolId>,
        mode: Mode,
    ) -> FunctionId {
        let dso = at.dso;
        let start = symbol.map(|symbol| Place { dso, offset: symbol.range().start });
        let nameless = match symbol {
            Some(_) => None,
            None => symbols.nameless_function_at(at).map(|it| it.start),
        };
        let place = start.unwrap_or(Place { dso, offset: nameless.unwrap_or(u64::MAX) });
        *self.by_place.entry((place, mode)).or_insert_with(|| {
            let binary = &symbols.dso(dso).short_name;
            let raw_name = symbol.map_or(&[][..], |symbol| symbols.raw_name(symbol));
            let is_jit = matches!(symbols.dso(dso).description.origin, Origin::Jit(_));
            let offset = if is_jit { 0 } else { place.offset };
            let key = (binary.clone(), raw_name.into(), mode, offset);
            let id = *self.ids.entry(key).or_insert_with(|| {
                let name = match (symbol, nameless) {
                    (Some(symbol), _) => symbols.name(symbol),
                    (None, Some(start)) => nameless_function(binary, start).into(),
                    (None, None) => bracketed(binary),
                };
                let function = trim::Function { dso, symbol, inlined: None };
                self.functions.push(Function {
                    traits: self.trim.traits(symbols, &function, || name.to_vec()),
                    binary: binary.clone(),
                    name: name.into(),
                    mode,
                    start,
                    state: None,
                });
                self.functions.len() as FunctionId - 1
            });
            self.functions[id as usize].start = start;
            id
        })
    }

    fn waiting_in(&mut self, function: FunctionId, state: State) -> FunctionId {
        *self.waits.entry((function, state)).or_insert_with(|| {
            let Function { binary, name, mode, start, .. } = &self.functions[function as usize];
            let name = [name, format!(" [{}]", state.name()).as_bytes()].concat();
            let waiting = Function {
                binary: binary.clone(),
                name,
                mode: *mode,
                start: *start,
                state: Some(state),
                traits: Traits::default(),
            };
            self.functions.push(waiting);
            self.functions.len() as FunctionId - 1
        })
    }

    /// `stack` has the function that the sample counts for, and then its call chain.
    fn trim_stack(&mut self, sample: &Sample, stack: &mut Vec<FunctionId>) {
        let leaf = stack[0];
        if stack.len() == 1 {
            stack.push(leaf);
        }
        let has_root = sample.attr.role() != SampleRole::Cause;
        let is_rooted = self.trim.apply(stack, 1, has_root, |id| self.function(id).traits);
        let Function { traits, mode, .. } = *self.function(leaf);
        if (traits.is_hidden || is_rooted) && !stack[1..].contains(&leaf) {
            let in_same_mode = stack[1..].iter().find(|&&id| self.function(id).mode == mode);
            stack[0] = in_same_mode.or(stack.get(1)).copied().unwrap_or_else(|| self.placeholder());
        }
    }

    fn placeholder(&mut self) -> FunctionId {
        *self.placeholder.get_or_insert_with(|| {
            self.functions.push(Function {
                binary: Vec::new(),
                name: ALL_HIDDEN.into(),
                mode: Mode::User,
                start: None,
                state: None,
                traits: Traits::default(),
            });
            self.functions.len() as FunctionId - 1
        })
    }

    fn add(&mut self, header: &Header, thread: &ThreadView, sample: &Sample) -> Result<()> {
        let first_of_group = || header.events.shown_with(sample.event)[0];
        let event =
            *entry(&mut self.graph_of_event, sample.event).get_or_insert_with(first_of_group);
        let mut stack = std::mem::take(&mut self.stack);
        stack.clear();
        for (mode, address) in
            [(sample.mode(), sample.own_address())].into_iter().chain(sample.frames())
        {
            stack.push(self.function_at(thread, mode, address));
        }
        if self.trim.is_active() {
            self.trim_stack(sample, &mut stack);
        }
        if let Some(state) = sample.off_cpu_state() {
            stack[0] = self.waiting_in(stack[0], state);
        }
        // The chain usually starts with the sampled address again.
        let functions = &stack[usize::from(stack.get(1) == Some(&stack[0]))..];
        let graph = entry(&mut self.graphs, event);
        let weight = Weight::of(sample);
        graph.whole += weight;
        graph.own.add(functions[0], weight);
        graph.by_thread.add((sample.tid, functions[0]), weight);
        thread
            .machine
            .comm(thread.comm)
            .clone_into(self.thread_names.entry(sample.tid).or_default());
        graph.instructions.add(thread.locate(sample.mode(), thread.named_ip(sample)), weight);
        graph.add_stack(functions, weight);
        if sample.attr.has_labels() {
            let labels = self.labels.get_or_insert_with(|| Labels::new(LabelChoice::All));
            graph.by_labels.add((labels.set_of(header, sample)?, functions[0]), weight);
        }
        self.stack = stack;
        Ok(())
    }
}

/// The consumer that fills [`CallGraphs`]. With `LIVE`, the machine evicts what is no longer used. For a
/// file it keeps everything, so that any function can be annotated afterwards.
pub struct CallCollector<const LIVE: bool>(pub CallGraphs);

impl<const LIVE: bool> Consumer for CallCollector<LIVE> {
    const KEEPS_IDS: bool = !LIVE;

    fn wants_stacks(&self, _event: usize) -> bool {
        true
    }

    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        self.0.add(header, &machine.view(sample.pid, sample.tid), sample)
    }

    fn names_changed(&mut self, dso: DsoId) {
        self.0.by_address = AddressCache::default();
        self.0.by_place.retain(|(place, _), _| place.dso != dso);
    }
}
