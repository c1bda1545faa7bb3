//! Labels during a recording. They take no samples: the programs of the other sources read them, and
//! this module tells those programs where to look.
//!
//! The [`locator`] follows the target's processes on a thread of its own, and publishes where each has
//! its variables. [`sites`] does the same for the arguments of probes.

mod binaries;
mod locator;
pub mod sites;
pub mod waiting;

use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow, bail};

use self::locator::Locator;
use super::inbox::Inbox;
use super::{Attach, AttachContext, Loader, OpenSource, Source};
use crate::format::event_kind::EventKind;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::Options;
use crate::plan::{Needs, Plan, PlannedEvent, Planner};
use crate::target::Change;

/// The file descriptors to reserve for the shared maps, and the object that makes them.
const DESCRIPTORS: usize = 48;

pub struct Labels;

impl Planner for Labels {
    fn has_kind(&self, _: EventKind) -> bool {
        false
    }

    fn configure(&self, event: &mut PlannedEvent, _: &Options, _: &dyn Capabilities) -> Result<()> {
        bail!("{} is no label", event.spec.name)
    }

    fn needs(&self, plan: &Plan, _: &Options) -> Needs {
        plan.labels.as_ref().map_or(Needs::default(), |labels| Needs {
            descriptors: DESCRIPTORS,
            mmap_wakeups: labels.needs_locations(),
            ..Needs::default()
        })
    }

    fn explain_rate(&self, _: &PlannedEvent, _: &Options) -> String {
        String::new()
    }
}

impl Source for Labels {
    fn load(&self, loader: &mut Loader) -> Result<Option<Attach>> {
        let Some(maps) = loader.kernel.labels.clone().filter(|it| it.plan.needs_locations()) else {
            return Ok(None);
        };
        Ok(Some(Box::new(move |context| {
            Ok(Box::new(OpenLabels::start(Locator::new(maps), context)?))
        })))
    }
}

struct OpenLabels {
    inbox: Arc<Inbox>,
    thread: Option<JoinHandle<Locator>>,
}

impl OpenLabels {
    fn start(mut locator: Locator, context: &AttachContext) -> Result<Self> {
        locator.begin(&context.processes.list(), context.command)?;
        let inbox = Arc::<Inbox>::default();
        let incoming = Arc::clone(&inbox);
        let follow = move || {
            locator.follow(&incoming);
            locator
        };
        let thread = (std::thread::Builder::new().name("recorder-label".into()).spawn(follow))
            .context("cannot start a thread; check `ulimit -u`")?;
        Ok(Self { inbox, thread: Some(thread) })
    }

    fn end_locator(&mut self) -> Option<Locator> {
        self.inbox.close();
        self.thread.take()?.join().ok()
    }
}

impl Drop for OpenLabels {
    fn drop(&mut self) {
        self.end_locator();
    }
}

impl OpenSource for OpenLabels {
    fn target_changed(&mut self, changes: &[Change], complete: Option<u64>) {
        self.inbox.add(changes, complete);
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        self.end_locator()
            .ok_or(anyhow!("the thread of labels panicked"))?
            .binaries
            .check_all_found()
    }
}
