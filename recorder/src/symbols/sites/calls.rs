//! Finds the sites at which the calls of a function begin and end.

use anyhow::{Result, bail, ensure};
use foldhash::HashSet;
use recorder_common::kernel::Architecture;

use super::emulated::{Exit, Graph};
use super::flow::{Body, DecodedInstruction, Flow};
use super::{CallCode, Function, FunctionCode, MAX_SITES, Role, Site, SiteFinder, SpanCode};
use crate::symbols::spelling::plainest;

/// How many functions that a probed function jumps to, as in a tail call, are probed as part of it.
const MAX_FOLLOWED: usize = 16;

impl SiteFinder {
    /// Decodes the function that contains a jump's target. `None` if it cannot be probed.
    fn body_around(&self, target: u64) -> Option<Body> {
        let by_symbol = || Some(self.symbols().entries()[self.symbols().find(target)?].range());
        if !self.is_own_code(target) {
            return None;
        }
        let extent = self.cfi().function_at(target).or_else(by_symbol)?;
        self.decode(&extent).ok().filter(|body| body.has_instruction_at(target))
    }

    /// Adds the functions that `bodies` jump to, transitively, up to [`MAX_FOLLOWED`] of them.
    /// `resolve` tells where a jump to an offset really leads.
    pub(super) fn follow_jumps(&self, bodies: &mut Vec<Body>, resolve: impl Fn(u64) -> u64) {
        let max_len = bodies.len() + MAX_FOLLOWED;
        let mut next = 0;
        while let Some(body) = bodies.get(next) {
            for target in Vec::from_iter(body.targets().map(&resolve)) {
                if bodies.len() < max_len && !bodies.iter().any(|it| it.extent.contains(&target)) {
                    bodies.extend(self.body_around(target));
                }
            }
            next += 1;
        }
    }

    /// The instructions at which control leaves `bodies`.
    fn exits<'a>(&self, bodies: &'a [Body]) -> Vec<(&'a DecodedInstruction, Role)> {
        let is_probed = |target| bodies.iter().any(|body| body.extent.contains(&target));
        // A call can be tracked beyond a jump only on x86-64, where its return address stays at a
        // known place on the stack.
        let can_follow = self.architecture == Architecture::X86_64;
        let instructions = bodies
            .iter()
            .flat_map(|body| &body.instructions)
            .filter(|decoded| decoded.can_be_probed);
        let exits = instructions.filter_map(|decoded| {
            let role = match decoded.flow {
                Flow::Return => Role::Return,
                Flow::Jump(target) | Flow::Branch(target) if is_probed(target) => return None,
                Flow::Indirect if self.has_frame_at(decoded) => return None,
                Flow::Jump(_) | Flow::Branch(_) | Flow::Indirect if can_follow => Role::Jump,
                Flow::Jump(_) | Flow::Indirect => Role::Return,
                _ => return None,
            };
            Some((decoded, role))
        });
        exits.collect()
    }

    pub(super) fn has_frame_at(&self, instruction: &DecodedInstruction) -> bool {
        self.cfi().has_frame_at(instruction.offset, self.architecture)
    }

    /// The sites for the exits of `bodies`, of which those from index `own` on are only jumped to.
    fn exit_sites(&self, bodies: &[Body], own: usize, entries: &[u64]) -> Vec<Site> {
        let contains =
            |bodies: &[Body], offset| bodies.iter().any(|it| it.extent.contains(&offset));
        let (returns, jumps): (Vec<_>, Vec<_>) =
            self.exits(bodies).into_iter().partition(|&(_, role)| role == Role::Return);
        // A jump with a frame is no tail call, so it may come back.
        let graph = Graph::new(bodies, entries, |it| match it.flow {
            Flow::Table => true,
            Flow::Indirect => self.has_frame_at(it),
            Flow::Jump(target) | Flow::Branch(target) => {
                !contains(bodies, target) && self.has_frame_at(it)
            }
            Flow::Continue | Flow::Return => false,
        });
        let offsets = Vec::from_iter(returns.iter().map(|(it, _)| it.offset));
        let moved_site = |exit: Exit, role| {
            let site = self.moved_site(graph.at(exit.offset)?, role)?;
            let Some(condition) = exit.condition else { return Some(site) };
            let cookie = site.cookie.exiting_if(condition);
            self.rules.has_cookies.then_some(Site { cookie, ..site })
        };
        let moved = graph.exits(&offsets, &|exit| moved_site(exit, Role::Return).is_some());
        let mut sites = Vec::from_iter(jumps.into_iter().map(|(it, role)| Site::on(it, role)));
        for ((exit, _), moved) in returns.into_iter().zip(moved) {
            let role = if contains(&bodies[own..], exit.offset) {
                Role::ReturnAfterJump
            } else {
                Role::Return
            };
            match moved[..] {
                [only] if only.offset == exit.offset => sites.push(Site::on(exit, role)),
                _ => sites.extend(moved.into_iter().filter_map(|it| moved_site(it, role))),
            }
        }
        // One jump can stand for several returns, and then gets the role that expects less.
        sites.sort_unstable_by_key(|site| (site.offset, site.role == Role::Return));
        sites.dedup_by_key(|site| site.offset);
        sites
    }

    /// The site at which a call of `body` begins. It replaces any of the `exits` that is on the same
    /// instruction, since two probes there would run in an undefined order.
    fn entry_site(
        &self,
        body: &Body,
        targets: &HashSet<u64>,
        exits: &mut Vec<Site>,
    ) -> Result<Site> {
        let first = Self::entry_of(body)?;
        let loops =
            targets.iter().any(|target| (body.extent.start..=first.offset).contains(target));
        let plain = Site::on(first, if loops { Role::EntryOrLoop } else { Role::Entry });
        let exit_at = |offset| exits.iter().find(|exit| exit.offset == offset).copied();
        let moved = self.prologue(body, targets).iter().find_map(|instruction| {
            match exit_at(instruction.offset) {
                Some(exit) if exit.role != Role::Jump => {
                    Some(Site { role: Role::WholeCall, ..exit })
                }
                _ => self.moved_site(instruction, Role::Entry),
            }
        });
        let site = moved.filter(|_| !loops).unwrap_or(plain);
        exits.retain(|exit| exit.offset != site.offset);
        Ok(site)
    }

    pub(super) fn boundaries_of(&self, functions: &[Function]) -> Result<(Vec<Site>, CallCode)> {
        let decode = |function: &Function| self.decode(&function.extent);
        let mut bodies: Vec<_> = functions.iter().map(decode).collect::<Result<_>>()?;
        self.follow_jumps(&mut bodies, std::convert::identity);
        let copies =
            || bodies.iter().zip(functions).filter(|(_, it)| !it.is_cold_part).map(|it| it.0);
        let starts = Vec::from_iter(copies().map(|body| body.extent.start));
        let mut sites = self.exit_sites(&bodies, functions.len(), &starts);
        let targets = HashSet::from_iter(bodies.iter().flat_map(Body::targets));
        let mut entries = Vec::new();
        for body in copies() {
            let site = self.entry_site(body, &targets, &mut sites)?;
            entries.push(body.extent.start..=site.offset);
            sites.push(site);
        }
        ensure!(
            sites.len() <= MAX_SITES,
            "it would take {} probes, and the limit is {MAX_SITES}; give a fuller name, or another",
            sites.len()
        );
        let mut extents = Vec::from_iter(bodies.into_iter().map(|body| body.extent));
        let jumped_to = extents.split_off(functions.len());
        Ok((sites, CallCode::Function(FunctionCode { extents, entries, jumped_to })))
    }

    /// The sites at which calls of a function begin and end, and its code. `None` if the binary lacks
    /// the function.
    pub fn call_boundaries(&self, name: &str) -> Result<Option<(Vec<Site>, CallCode)>> {
        let functions = self.functions(name)?;
        if functions.iter().all(|function| function.is_cold_part) {
            return Ok(None);
        } else if self.binary.is_go() {
            bail!(
                "Go moves its stacks and its goroutines between threads, so its calls cannot be \
                 followed; use --filter 'stack == {name}'"
            );
        }
        self.boundaries_of(&functions).map(Some)
    }

    /// Each function's name, and the sites for its calls if they can be followed.
    pub fn all_call_boundaries(&self) -> impl Iterator<Item = (Vec<u8>, Option<Vec<Site>>)> {
        let table = self.symbols();
        table.entries().iter().filter_map(move |entry| {
            let raw = table.raw_name(entry);
            let function = Function::new(raw, entry.range());
            (!function.is_cold_part && self.is_own_code(entry.start)).then(|| {
                let found = (!self.binary.is_go()).then(|| self.boundaries_of(&[function]).ok());
                (plainest(raw).into(), found.flatten().map(|(sites, _)| sites))
            })
        })
    }

    /// The code of a span that has these sites.
    pub fn span_code(&self, sites: &[Site]) -> CallCode {
        let [starts, ends] = [Role::Start, Role::End].map(|role| {
            Vec::from_iter(sites.iter().filter(|site| site.role == role).map(|site| site.offset))
        });
        let mut bodies = Vec::<Body>::new();
        for &start in &starts {
            if !bodies.iter().any(|body| body.extent.contains(&start)) {
                let Some(body) = self.body_around(start) else { return CallCode::Opaque };
                bodies.push(body);
            }
        }
        let has_end = |body: &Body| ends.iter().any(|end| body.extent.contains(end));
        if bodies.is_empty() || !bodies.iter().all(has_end) {
            return CallCode::Opaque;
        }
        self.follow_jumps(&mut bodies, std::convert::identity);
        CallCode::Span(SpanCode { bodies, starts, ends })
    }
}
