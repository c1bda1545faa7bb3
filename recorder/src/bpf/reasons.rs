//! Logs why the program dropped each sample, under `-vv`. Each of the program's messages starts
//! with the number of the clause that failed, which is replaced with the clause's text.

use std::sync::{Arc, Mutex, PoisonError};

use log::{Log, Metadata, Record, trace};
use recorder_common::calls::OUTSIDE_CALLS;

use crate::filter::Filter;

pub fn clause_texts(filter: &Filter) -> Vec<String> {
    filter.clauses.iter().map(|clause| clause.text.clone()).collect()
}

pub struct DropLogger {
    pub(super) event: String,
    pub(super) clauses: Arc<Mutex<Vec<String>>>,
}

impl Log for DropLogger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let message = record.args().to_string();
        let Some((number, sample)) = message.split_once(' ') else { return };
        let clauses = self.clauses.lock().unwrap_or_else(PoisonError::into_inner);
        let reason = match number.parse() {
            Ok(OUTSIDE_CALLS) => "it is in no call".into(),
            Ok(number) if let Some(clause) = clauses.get(number as usize) => {
                format!("`{clause}` is false")
            }
            _ => return,
        };
        trace!("dropped a sample of {} ({sample}): {reason}", self.event);
    }

    fn flush(&self) {}
}
