//! Draws the browser: a title, the page, and under it the ledger and a prompt.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Clear, Padding, Paragraph};

use super::page::{self, Content};
use super::state::{Browser, Prompt};
use super::{ProfileSource, events};
use crate::text::printable;
use crate::views::{calls, ledger};

const KEYS: &str = "\
Up Down j k     Move; also PgUp, PgDn, Home and End
Enter Right     Callers and callees; again for instructions
c               Callers and callees
a               Instructions
t               The call tree, where Enter opens and closes
T  L            Threads, or labels' values, where Enter shows one's functions
Esc Left        Back
/               Search
s               Sort by own samples, or with callees
Tab e           The next event
f               Edit the filter; Ctrl-U clears it
z               Forget the samples so far (top)
q               Quit";

/// The width of the two percentage columns and the gap after them.
const SHARES_WIDTH: usize = 19;

const HINTS: &str = "Enter open  Esc back  t tree  T threads  / search  f filter  ? keys  q quit";

/// The footer: the current event's sample counts, and any remarks and warnings.
fn ledger_lines(browser: &Browser, source: &dyn ProfileSource) -> Vec<String> {
    let Some((_, event, tally)) = events(source).find(|it| it.0 == browser.event) else {
        return Vec::new();
    };
    let mut lines = vec![format!(
        "{}: {} kept, {} filtered, {} lost, {} throttled",
        event.name, tally.kept, tally.filtered, tally.lost, tally.throttled
    )];
    lines.extend(ledger::remarks(&event, &tally, source.ledger().is_excerpt));
    lines.extend(calls::summary(source.ledger()));
    lines.extend(ledger::warnings(source.header(), source.ledger()));
    lines
}

fn row(line: &page::Line, source: &dyn ProfileSource, colour: bool, width: u16) -> Line<'static> {
    let [first, second] =
        line.shares.map(|share| share.map(|share| format!("{share:.2}%")).unwrap_or_default());
    let heat = match line.shares[0] {
        Some(5.0..) if colour => Style::new().fg(Color::Red),
        Some(0.5..) if colour => Style::new().fg(Color::Green),
        _ => Style::new(),
    };
    let text =
        Span::raw(line.text(source.call_graphs(), usize::from(width).saturating_sub(SHARES_WIDTH)));
    let text = match line.content {
        Content::Heading(_) => text.bold(),
        Content::Function(id) if colour && source.call_graphs().function(id).state.is_some() => {
            text.magenta()
        }
        _ => text,
    };
    Line::from(vec![
        Span::styled(format!("{first:>8}"), heat),
        Span::raw(format!("{second:>9}  ")),
        text,
    ])
}

pub fn draw(frame: &mut Frame, browser: &mut Browser, source: &dyn ProfileSource, colour: bool) {
    let plain = |text: &str| Line::raw(printable(text.as_bytes()).into_owned());
    let mut footer: Vec<_> =
        ledger_lines(browser, source).iter().map(|line| plain(line).bold()).collect();
    footer.extend(
        browser.notice.lines().map(|line| if colour { plain(line).yellow() } else { plain(line) }),
    );
    let prompt = match &browser.prompt {
        Prompt::Filter(text) => format!("filter: {text}"),
        Prompt::Search => format!("search: {}", browser.here.search),
        Prompt::None | Prompt::Help => {
            if browser.here.search.is_empty() {
                HINTS.into()
            } else {
                format!("search: {}  (Esc clears it)", browser.here.search)
            }
        }
    };
    let footer_height = (footer.len() as u16).min(frame.area().height / 2);
    let heights = [
        Constraint::Length(1),
        Constraint::Length(1),
        Constraint::Fill(1),
        Constraint::Length(footer_height),
        Constraint::Length(1),
    ];
    let [title_area, columns_area, body, footer_area, prompt_area] =
        Layout::vertical(heights).areas(frame.area());

    let here = &mut browser.here;
    browser.height = body.height.into();
    here.top =
        here.top.clamp((here.selected + 1).saturating_sub(browser.height.max(1)), here.selected);
    let [first, second, rest] = here.page.columns();
    frame.render_widget(
        plain(&format!(" {} | {}", source.name(), here.page.title(source.call_graphs())))
            .reversed(),
        title_area,
    );
    frame.render_widget(
        Line::raw(format!("{first:>8}{second:>9}  {rest}")).underlined(),
        columns_area,
    );
    for ((index, line), area) in browser.lines.iter().enumerate().skip(here.top).zip(body.rows()) {
        let row = row(line, source, colour && index != here.selected, area.width);
        frame.render_widget(if index == here.selected { row.reversed() } else { row }, area);
    }
    if browser.lines.is_empty() {
        frame.render_widget(
            Line::raw(if here.search.is_empty() {
                "  No samples."
            } else {
                "  Nothing matches the search."
            }),
            body,
        );
    }
    frame.render_widget(Paragraph::new(footer), footer_area);
    // A long prompt shows its end, where the cursor is.
    let prompt = plain(&prompt);
    let width = prompt.width() as u16;
    let is_typing = matches!(browser.prompt, Prompt::Filter(_) | Prompt::Search);
    let hidden = if is_typing { (width + 1).saturating_sub(prompt_area.width) } else { 0 };
    frame.render_widget(Paragraph::new(prompt).scroll((0, hidden)), prompt_area);
    if is_typing {
        frame.set_cursor_position((width - hidden.min(width), prompt_area.y));
    } else if browser.prompt == Prompt::Help {
        let area = body
            .centered(Constraint::Length(66), Constraint::Length(KEYS.lines().count() as u16 + 2));
        frame.render_widget(Clear, area);
        frame.render_widget(
            Paragraph::new(KEYS)
                .block(Block::bordered().title(" Keys ").padding(Padding::horizontal(1))),
            area,
        );
    }
}
