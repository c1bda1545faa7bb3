//! Runs a recording: opens its events, waits on their rings, and writes their records.
//!
//! The `session` owns the events and drains their rings into the queue. The `event_loop` does all
//! the waiting, with tokio on one thread. The `writer` runs the pipeline and the output on a second
//! thread.

mod attach;
mod calls;
mod cgroups;
mod control;
mod describe;
mod doctor;
mod event_loop;
mod header;
mod interpreters;
mod jit;
mod labels;
mod live;
mod mover;
mod processor;
mod readiness;
mod recovery;
mod sampler;
mod second_pass;
mod service;
mod session;
mod start;
mod steps;
mod timers;
mod totals;
mod workload;
mod writer;

use anyhow::{Context, Result};

use control::{Control, Milestone};
pub use doctor::{Finding, examine};
use event_loop::{Recording, Stop};
pub use live::Live;
use readiness::Signals;
pub use sampler::remove_when_unused;
use second_pass::SecondPass;
pub use service::record_into_window;
pub use start::Planned;
pub use workload::ProcessExit;
use workload::Workload;
use writer::Store;

use crate::host::sys;
use crate::output::{Draft, Written, is_stdout};
use crate::plan::options::Options;

/// Forks the command to record, if there is one, and leaves it paused before its exec. This must
/// happen early, so that the command inherits none of our descriptors, limits or signal handlers.
fn fork_command(options: &Options) -> Result<Option<Workload>> {
    if options.command.is_empty() {
        return Ok(None);
    }
    let (sampler, of_sampler) = sampler::prepare(options)?;
    let variables = [jit::environment(options), of_sampler].concat();
    let mut workload =
        Workload::fork_paused(&jit::command(options), &variables, is_stdout(&options.output))?;
    workload.sampler = sampler;
    Ok(Some(workload))
}

pub fn runtime() -> Result<tokio::runtime::Runtime> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.context("cannot set up waiting; raise the limit on open files with `ulimit -n`")
}

/// Records until the command or the target ends, the time is up or a signal arrives. `report` runs
/// as soon as the file is finished. Returns how the recorder should exit.
pub fn record(options: &Options, report: impl FnOnce(&Written)) -> Result<ProcessExit> {
    let mut control = options.control.as_ref().map(Control::open).transpose()?;
    let mut workload = fork_command(options)?;
    // The code that parsed the command line is not needed again, so drop it from resident memory.
    sys::release_own_code();
    let planned = Planned::new(options)?;
    // A write past `ulimit -f` then fails with an error, like a write to a full disk.
    sys::ignore(rustix::process::Signal::XFSZ);
    let (draft, destination) = Draft::prepare(&options.output)?;
    runtime()?.block_on(async {
        let mut signals = Signals::catch(options.filter_file.is_some())?;
        let mut jit = None;
        let (mut session, mut writer) =
            planned.start(workload.as_ref(), &mut jit, Store::File(destination))?;
        let second_pass = SecondPass::new(options, &session);
        if let Some(workload) = &mut workload {
            workload.release()?;
        }

        let mut recording =
            Recording::new(options, &mut session, &writer, workload.as_ref(), control.as_mut());
        // The output file gets its name only now that the command has started.
        let stop = match draft.publish() {
            Ok(()) => recording.run(&mut signals).await,
            Err(error) => Err(error),
        };
        let mut acks = recording.acks;
        let closed = session.close();
        let mut written = event_loop::finish_writing(&mut writer, &mut signals).await;
        if let Some(second_pass) = second_pass {
            written = written.map(|written| second_pass.run(written));
        }
        if let Some(control) = &mut control {
            let reached = if stop.is_ok() && written.is_ok() {
                Milestone::Finished
            } else {
                Milestone::Rotations(writer.rotations())
            };
            acks.send_up_to(control, reached);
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
            None => ProcessExit::Exited(0),
        };
        stop.and(written).and(closed).map(|()| ending)
    })
}
