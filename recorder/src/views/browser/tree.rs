//! Builds the lines of the browser's call tree.

use foldhash::HashMap;

use super::page::{Content, Line, share};
use crate::profile::calls::{BranchId, CallGraph, MAX_BRANCHES};
use crate::profile::histogram::Weight;

/// A branch starts out open if it has at least the total period divided by this.
const AUTO_OPEN_DIVISOR: u64 = 20;

/// The branches that the user has opened (true) or closed (false).
pub type Folds = HashMap<BranchId, bool>;

pub fn lines(graph: &CallGraph, folds: &Folds) -> Vec<Line> {
    let mut callees = HashMap::<_, Vec<_>>::default();
    for (id, (&(caller, _), _)) in (0..).zip(graph.tree.iter()) {
        callees.entry(caller).or_default().push(id);
    }
    let period = |id: &BranchId| graph.tree.get(*id).1.period;
    // Callees are sorted lightest first, since `pending` is popped from its end.
    let mut take_callees = |caller| {
        let mut ids = callees.remove(&caller).unwrap_or_default();
        ids.sort_by_key(period);
        ids
    };
    let mut pending = Vec::from_iter(take_callees(None).into_iter().map(|id| (id, 0)));
    let mut lines = Vec::new();
    if graph.tree.len() == MAX_BRANCHES {
        let notice = "The tree is full, so later stacks count only along its existing branches";
        lines.push(Line::heading(notice));
    }
    while let Some((id, depth)) = pending.pop() {
        let (&(_, function), total) = graph.tree.get(id);
        let callees = take_callees(Some(id));
        let own = Weight {
            period: callees.iter().map(period).fold(total.period, u64::saturating_sub),
            ..total
        };
        let is_open = folds
            .get(&id)
            .copied()
            .unwrap_or(total.period >= graph.whole.period / AUTO_OPEN_DIVISOR);
        let own_share = if own.period > 0 { share(own, graph.whole) } else { None };
        lines.push(Line {
            shares: [share(total, graph.whole), own_share],
            content: Content::Branch {
                id,
                function,
                depth,
                is_open: (!callees.is_empty()).then_some(is_open),
            },
        });
        if is_open {
            pending.extend(callees.into_iter().map(|callee| (callee, depth + 1)));
        }
    }
    lines
}
