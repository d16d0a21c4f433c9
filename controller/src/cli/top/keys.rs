//! Turns the keys that are pressed in `top` into actions.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyEventKind, KeyModifiers};

pub enum Action {
    /// Moves the selection down by this many sessions.
    MoveSelection(isize),
    /// Opens a window of the selected session, or closes the open one.
    ToggleWindow,
    /// Labels the latest window.
    Label(String),
    /// Shows or hides the diff of the last two windows.
    ToggleDiff,
    Quit,
}

#[derive(Default)]
pub struct Keyboard {
    /// The label that is being typed. While there is one, keys edit it.
    label: Option<String>,
}

impl Keyboard {
    /// Returns the label that is being typed.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// Handles `key`, and returns the action that it completes.
    pub fn press(&mut self, key: KeyEvent) -> Option<Action> {
        if key.kind != KeyEventKind::Press {
            return None;
        }
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return (key.code == KeyCode::Char('c')).then_some(Action::Quit);
        }
        match (&mut self.label, key.code) {
            (Some(_), KeyCode::Enter) => return self.label.take().map(Action::Label),
            (Some(_), KeyCode::Esc) => self.label = None,
            (Some(label), KeyCode::Backspace) => _ = label.pop(),
            (Some(label), KeyCode::Char(character)) => label.push(character),
            (None, KeyCode::Char('l')) => self.label = Some(String::new()),
            (None, KeyCode::Char(' ')) => return Some(Action::ToggleWindow),
            (None, KeyCode::Char('d')) => return Some(Action::ToggleDiff),
            (None, KeyCode::Char('q')) => return Some(Action::Quit),
            (None, KeyCode::Up | KeyCode::Char('k')) => return Some(Action::MoveSelection(-1)),
            (None, KeyCode::Down | KeyCode::Char('j')) => return Some(Action::MoveSelection(1)),
            _ => {}
        }
        None
    }
}
