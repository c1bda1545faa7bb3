//! Finds things in recorder's HTML page.

use crate::browser::{Browser, Point, key};

impl Browser {
    /// Each box that is drawn, with its percentage of the width.
    pub fn shares(&self) -> String {
        let share =
            "it => `${labelOf(it.box)} ${Math.round(100 * it.width / flame.placed[0].width)}`";
        self.text(&format!("flame.placed.map({share}).join(', ')"))
    }

    /// The middle of a cell of the heat map, whose number is an expression.
    pub fn at_cell(&self, cell: &str) -> Point {
        let x = format!("HEAT.left + (Math.floor(({cell}) / rows) + 0.5) * cellWidth()");
        self.middle_of("byId('heat')");
        self.point_in(
            "byId('heat')",
            &x,
            &format!("HEAT.top + (({cell}) % rows + 0.5) * HEAT.cellHeight"),
        )
    }

    /// The middle of a box. `placed` is an expression for one of `flame.placed`.
    pub fn at_box(&self, placed: &str) -> Point {
        let x = format!("{placed}.x + {placed}.width / 2");
        self.point_in("byId('flame')", &x, &format!("({placed}.depth + 0.5) * BOX_HEIGHT"))
    }

    pub fn at_box_named(&self, name: &str) -> Point {
        self.at_box(&format!("flame.placed.find(it => labelOf(it.box) == '{name}')"))
    }

    /// Chooses an option of a list with the keyboard.
    #[track_caller]
    pub fn choose(&self, id: &str, index: u64) {
        self.tab_to(id);
        self.press(String::from_iter([key::HOME].into_iter().chain((0..index).map(|_| key::DOWN))));
        assert_eq!(self.read(&format!("byId('{id}').selectedIndex")), index, "{id}");
    }

    /// Replaces the text of a field.
    pub fn type_into(&self, id: &str, text: &str) {
        self.click_on(id);
        self.press_with(key::CONTROL, 'a');
        self.press(format!("{}{text}", key::BACKSPACE));
    }
}
