//! A recording in progress: the session that owns its events, the loop that waits on them, and
//! the thread that writes.

mod accounts;
mod assembly;
mod control;
mod describe;
mod doctor;
mod event_loop;
mod header;
mod live;
mod readiness;
mod session;
mod stage;
mod workload;
mod writer;

use anyhow::{Context, Result};

use control::Control;
pub use doctor::{Finding, examine};
use event_loop::{Recording, Stop};
pub use live::Live;
use readiness::Signals;
use session::Session;
pub use workload::Ending;
use workload::Workload;

use crate::host::sys;
use crate::output::{Output, Written, is_stdout};
use crate::perf::event::can_sample;
use crate::plan::Plan;
use crate::plan::options::Options;

/// Records until the command or the target ends, the time is up or a signal comes. `report` runs
/// as soon as the file is finished. Returns how the recorder should end.
pub fn record(options: &Options, report: impl FnOnce(&Written)) -> Result<Ending> {
    let mut control = options.control.as_ref().map(Control::open).transpose()?;
    // Early, so that the command inherits none of the descriptors, limits or handlers set up below.
    let mut workload = (!options.command.is_empty())
        .then(|| Workload::hold(&options.command, is_stdout(&options.output)))
        .transpose()?;
    let command = workload.as_ref().map(Workload::pid);
    let plan = Plan::new(options, can_sample)?;
    // A write past `ulimit -f` then fails like one to a full disk.
    sys::ignore(rustix::process::Signal::XFSZ);
    let (output, file) = Output::prepare(&options.output)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime =
        runtime.context("cannot set up waiting; raise the limit on open files with `ulimit -n`")?;
    runtime.block_on(async {
        let mut signals = Signals::catch()?;
        let mut session = Session::open(options, plan, command, file)?;
        session.begin(options, command)?;
        workload.as_mut().map(Workload::release).transpose()?;

        let mut recording = Recording {
            session: &mut session,
            options,
            workload: workload.as_ref(),
            control: control.as_mut(),
            acks_owed: 0,
        };
        let stop = match output.publish() {
            Ok(()) => recording.run(&mut signals).await,
            Err(error) => Err(error),
        };
        let (acks_owed, (pipeline, closed)) = (recording.acks_owed, session.close());
        let written = event_loop::finish_writing(pipeline, &mut signals).await;
        control.iter_mut().for_each(|control| (0..acks_owed).for_each(|_| control.ack()));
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
