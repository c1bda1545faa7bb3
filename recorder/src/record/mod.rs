//! A recording in progress: the session that owns its events, the loop that waits on them, and
//! the thread that writes.

mod attach;
mod cgroups;
mod control;
mod describe;
mod doctor;
mod event_loop;
mod header;
mod interpreters;
mod jit;
mod live;
mod processor;
mod readiness;
mod recovery;
mod second_pass;
mod service;
mod session;
mod slow_calls;
mod start;
mod timers;
mod totals;
mod workload;
mod writer;

use anyhow::{Context, Result};

use control::{Control, Due};
pub use doctor::{Finding, examine};
use event_loop::{Recording, Stop};
use jit::JitRuntimes;
pub use live::Live;
use readiness::Signals;
use second_pass::SecondPass;
pub use service::keep_filled;
pub use start::Planned;
pub use workload::Ending;
use workload::Workload;
use writer::Store;

use crate::host::sys;
use crate::output::{Draft, Written, is_stdout};
use crate::plan::options::Options;

/// It comes early, so that the command inherits none of the descriptors, limits or handlers.
fn hold_command(options: &Options) -> Result<Option<Workload>> {
    let hold = || {
        Workload::hold(
            &jit::command(options),
            &jit::environment(options),
            is_stdout(&options.output),
        )
    };
    (!options.command.is_empty()).then(hold).transpose()
}

pub fn runtime() -> Result<tokio::runtime::Runtime> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.context("cannot set up waiting; raise the limit on open files with `ulimit -n`")
}

/// Records until the command or the target ends, the time is up or a signal comes. `report` runs
/// as soon as the file is finished. Returns how the recorder should end.
pub fn record(options: &Options, report: impl FnOnce(&Written)) -> Result<Ending> {
    let mut control = options.control.as_ref().map(Control::open).transpose()?;
    let mut workload = hold_command(options)?;
    // Neither parsing the command line nor setting up is needed again.
    sys::release_own_code();
    let planned = Planned::new(options)?;
    // A write past `ulimit -f` then fails like one to a full disk.
    sys::ignore(rustix::process::Signal::XFSZ);
    let (draft, destination) = Draft::prepare(&options.output)?;
    runtime()?.block_on(async {
        let mut signals = Signals::catch(options.filter_file.is_some())?;
        let mut jit = None;
        let (mut session, mut writer) =
            planned.start(workload.as_ref(), &mut jit, Store::File(destination))?;
        let second_pass = SecondPass::new(options, &session, jit.as_ref());
        if let Some(workload) = &mut workload {
            workload.release()?;
        }

        let mut recording =
            Recording::new(options, &mut session, &writer, workload.as_ref(), control.as_mut());
        let stop = match draft.publish() {
            Ok(()) => recording.run(&mut signals).await,
            Err(error) => Err(error),
        };
        let mut acks = recording.acks;
        let closed = session.close(|| jit.iter_mut().for_each(JitRuntimes::ask_a_last_time));
        let mut written = event_loop::finish_writing(&mut writer, &mut signals).await;
        if let Some(second_pass) = second_pass {
            written = written.map(|written| second_pass.run(written));
        }
        if let Some(control) = &mut control {
            let is_whole = stop.is_ok() && written.is_ok();
            acks.pay(
                control,
                if is_whole { Due::Finished } else { Due::Rotations(writer.rotations()) },
            );
        }
        if let (Ok(_), Ok(written)) = (&stop, &written) {
            report(written);
        }
        let ending = match &workload {
            Some(workload) => {
                event_loop::end_workload(
                    workload,
                    *stop.as_ref().unwrap_or(&Stop::Done),
                    &mut signals,
                )
                .await?
            }
            None => Ending::Exited(0),
        };
        stop.and(written).and(closed).map(|()| ending)
    })
}
