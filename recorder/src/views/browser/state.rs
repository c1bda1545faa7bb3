//! Where the user is in the browser, and what each key does.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::page::{Content, Line, Page};
use super::tree::Folds;
use super::{ProfileSource, events};
use crate::format::event_kind::EventKind;

pub struct Position {
    pub page: Page,
    pub selected: usize,
    /// The first line in view.
    pub top: usize,
    pub search: String,
}

impl Position {
    fn at(page: Page) -> Self {
        Self { page, selected: 0, top: 0, search: String::new() }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Prompt {
    None,
    Help,
    Search,
    Filter(String),
}

pub struct Browser {
    pub here: Position,
    /// The pages to go back to.
    history: Vec<Position>,
    pub event: usize,
    folds: Folds,
    pub lines: Vec<Line>,
    pub prompt: Prompt,
    /// An error or a warning, which is shown until the next key press.
    pub notice: String,
    /// How many lines fit on the screen.
    pub height: usize,
}

impl Browser {
    pub fn new(source: &dyn ProfileSource) -> Self {
        // `top` starts without any samples.
        let is_as_good = |&heap: &usize| {
            source.ledger().tally(heap).kept > 0
                || events(source).all(|(.., tally)| tally.kept == 0)
        };
        let heap = source.header().events.of_kind(EventKind::Heap).filter(is_as_good);
        let first_sampled =
            || events(source).find(|(.., tally)| tally.kept > 0).map(|found| found.0);
        let here = Position::at(Page::Functions { by_total: false });
        let mut browser = Self {
            here,
            history: Vec::new(),
            event: heap.or_else(first_sampled).unwrap_or(0),
            folds: Folds::default(),
            lines: Vec::new(),
            prompt: Prompt::None,
            notice: String::new(),
            height: 0,
        };
        browser.rebuild(source);
        browser
    }

    /// Rebuilds the lines. In the list of functions the cursor follows its function, unless it is
    /// on the first line.
    pub fn rebuild(&mut self, source: &dyn ProfileSource) {
        let is_ranking = matches!(self.here.page, Page::Functions { .. }) && self.here.selected > 0;
        let followed = if is_ranking {
            self.lines.get(self.here.selected).and_then(Line::function)
        } else {
            None
        };
        self.lines =
            self.here.page.lines(source.call_graphs(), source.symbols(), self.event, &self.folds);
        let search = self.here.search.to_lowercase();
        if !search.is_empty() {
            self.lines.retain(|line| {
                line.text(source.call_graphs(), usize::MAX).to_lowercase().contains(&search)
            });
        }
        let moved = followed.and_then(|function| {
            self.lines.iter().position(|line| line.function() == Some(function))
        });
        self.select(moved.unwrap_or(self.here.selected));
    }

    /// Returns to the first page, after the source has invalidated its function ids.
    pub fn reset(&mut self, source: &dyn ProfileSource) {
        *self = Self { event: self.event, ..Self::new(source) };
    }

    fn select(&mut self, line: usize) {
        self.here.selected = line.min(self.lines.len().saturating_sub(1));
    }

    fn open(&mut self, page: Page, source: &dyn ProfileSource) {
        self.history.push(std::mem::replace(&mut self.here, Position::at(page)));
        self.rebuild(source);
        let weight = |line: &Line| line.shares[0].unwrap_or(0.0);
        let start = match page {
            // The line of its own samples. A recursive function is among its callers too.
            Page::Calls(function) => self.lines.windows(2).rposition(|pair| {
                matches!(pair[1].content, Content::Heading(_))
                    && pair[0].function() == Some(function)
            }),
            Page::Tree | Page::Threads | Page::Thread(_) | Page::Labels | Page::Label(_) => None,
            _ => (0..self.lines.len())
                .max_by(|&a, &b| weight(&self.lines[a]).total_cmp(&weight(&self.lines[b]))),
        };
        self.select(start.unwrap_or(0));
        self.here.top = self.here.selected.saturating_sub(self.height / 2);
    }

    fn go_back(&mut self, source: &dyn ProfileSource) {
        if !self.here.search.is_empty() {
            self.here.search.clear();
        } else if let Some(previous) = self.history.pop() {
            self.here = previous;
            self.lines = Vec::new();
        }
        self.rebuild(source);
    }

    fn next_event(&mut self, source: &dyn ProfileSource) {
        let events: Vec<_> = events(source).map(|found| found.0).collect();
        self.event = events
            .iter()
            .find(|&&event| event > self.event)
            .or(events.first())
            .copied()
            .unwrap_or(0);
        self.folds.clear();
        self.rebuild(source);
    }

    /// Handles a key press. Returns false to quit.
    pub fn press(&mut self, key: KeyEvent, source: &mut dyn ProfileSource) -> bool {
        let with_control = key.modifiers.contains(KeyModifiers::CONTROL);
        if with_control && key.code == KeyCode::Char('c') {
            return false;
        }
        self.notice.clear();
        match (self.prompt.clone(), key.code) {
            (Prompt::None, _) => return self.navigate(key.code, source),
            (Prompt::Help, _)
            | (Prompt::Filter(_), KeyCode::Esc)
            | (Prompt::Search, KeyCode::Enter) => self.prompt = Prompt::None,
            (Prompt::Filter(text), KeyCode::Enter) => match source.set_filter(text.trim()) {
                Ok(()) => self.reset(source),
                Err(error) => self.notice = format!("{error:#}"),
            },
            (Prompt::Filter(text), code) => {
                self.prompt = Prompt::Filter(edited(text, code, with_control));
            }
            (Prompt::Search, code) => {
                self.here.search =
                    edited(std::mem::take(&mut self.here.search), code, with_control);
                if code == KeyCode::Esc {
                    self.prompt = Prompt::None;
                    self.here.search = String::new();
                }
                self.here.selected = 0;
                self.rebuild(source);
            }
        }
        true
    }

    fn navigate(&mut self, code: KeyCode, source: &mut dyn ProfileSource) -> bool {
        let Position { selected, page, .. } = self.here;
        let content = self.lines.get(selected).map(|line| line.content.clone());
        match (code, self.lines.get(selected).and_then(Line::function)) {
            (KeyCode::Char('q'), _) => return false,
            (KeyCode::Down | KeyCode::Char('j'), _) => self.select(selected + 1),
            (KeyCode::Up | KeyCode::Char('k'), _) => self.select(selected.saturating_sub(1)),
            (KeyCode::PageDown | KeyCode::Char(' '), _) => self.select(selected + self.height),
            (KeyCode::PageUp, _) => self.select(selected.saturating_sub(self.height)),
            (KeyCode::Home | KeyCode::Char('g'), _) => self.select(0),
            (KeyCode::End | KeyCode::Char('G'), _) => self.select(usize::MAX),
            (KeyCode::Enter | KeyCode::Right, _)
                if let Some(Content::Branch { id, is_open: Some(is_open), .. }) = content =>
            {
                self.folds.insert(id, !is_open);
                self.rebuild(source);
            }
            (KeyCode::Enter | KeyCode::Right, _) if let Some(Content::Thread(tid)) = content => {
                self.open(Page::Thread(tid), source);
            }
            (KeyCode::Enter | KeyCode::Right, _) if let Some(Content::Label(id)) = content => {
                self.open(Page::Label(id), source);
            }
            (KeyCode::Char('L'), _) if page != Page::Labels => self.open(Page::Labels, source),
            (KeyCode::Char('t'), _) if page != Page::Tree => self.open(Page::Tree, source),
            (KeyCode::Char('T'), _) if page != Page::Threads => self.open(Page::Threads, source),
            (KeyCode::Enter | KeyCode::Right | KeyCode::Char('c'), Some(function))
                if page != Page::Calls(function) =>
            {
                self.open(Page::Calls(function), source);
            }
            (KeyCode::Enter | KeyCode::Right | KeyCode::Char('a'), Some(function)) => {
                self.open(Page::Assembly(function), source);
            }
            (KeyCode::Esc | KeyCode::Left | KeyCode::Backspace, _) => self.go_back(source),
            (KeyCode::Tab | KeyCode::Char('e'), _) => self.next_event(source),
            (KeyCode::Char('s'), _) => {
                if let Page::Functions { by_total } = &mut self.here.page {
                    *by_total = !*by_total;
                    self.rebuild(source);
                }
            }
            (KeyCode::Char('z'), _) => {
                source.clear_samples();
                self.folds.clear();
                self.rebuild(source);
            }
            (KeyCode::Char('/'), _) => self.prompt = Prompt::Search,
            (KeyCode::Char('f'), _) => self.prompt = Prompt::Filter(source.filter().into()),
            (KeyCode::Char('?' | 'h') | KeyCode::F(1), _) => self.prompt = Prompt::Help,
            _ => {}
        }
        true
    }
}

fn edited(mut text: String, code: KeyCode, with_control: bool) -> String {
    match code {
        KeyCode::Char('u') if with_control => text.clear(),
        KeyCode::Char(c) if !with_control => text.push(c),
        KeyCode::Backspace => drop(text.pop()),
        _ => {}
    }
    text
}
