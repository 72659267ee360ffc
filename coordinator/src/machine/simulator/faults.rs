//! What strikes a simulated fleet.

use super::network::{DOWN, UP};
use super::{SimEvent, Simulation};
use crate::machine::{Seconds, WorkerId};

/// How long a worker takes to notice that its coordinator is silent.
const KEEPALIVE: Seconds = 1.3;

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Kill(usize),
    Freeze(usize, Seconds),
    /// Without a reset, in one direction or both.
    Cut(usize, [bool; 2]),
    Reset(usize),
    Slow(usize, f64),
    /// The coordinator's process, or its whole machine, in which case no connection is closed.
    Crash {
        silently: bool,
    },
}

impl Simulation {
    pub(super) fn draw_fault(&mut self) -> Fault {
        let index = self.rng.below(self.workers.len());
        let span = self.rng.between(0.05, 1.5);
        let directions = self.rng.pick(&[[true, true], [true, false], [false, true]]);
        let silently = self.rng.chance(0.3);
        self.rng.pick(&[
            Fault::Kill(index),
            Fault::Freeze(index, span),
            Fault::Cut(index, directions),
            Fault::Reset(index),
            Fault::Slow(index, 10.0),
            Fault::Crash { silently },
        ])
    }

    pub(super) fn inject(&mut self, fault: Fault) {
        let pause = self.rng.between(0.01, 0.8);
        match fault {
            Fault::Kill(index) => self.replace(index, pause),
            Fault::Freeze(index, _) if self.workers[index].frozen_until >= self.now => {}
            Fault::Freeze(index, span) => self.workers[index].frozen_until = self.now + span,
            Fault::Reset(index) => self.disconnect(index, 0.02),
            Fault::Slow(index, factor) => self.workers[index].step_time = self.scenario.step_times[index] * factor,
            Fault::Cut(index, directions) => {
                self.workers[index].session.into_iter().for_each(|id| self.cut(id, directions))
            }
            Fault::Crash { .. } if self.machine.is_none() || self.disk.summary.is_some() => {}
            Fault::Crash { silently } => {
                self.machine = None;
                self.after(pause, SimEvent::Restart);
                for id in self.workers.iter().filter_map(|worker| worker.session).collect::<Vec<_>>() {
                    if silently { self.cut(id, [true; 2]) } else { self.transmit(id, DOWN, SimEvent::Closed(id)) }
                }
            }
        }
    }

    fn cut(&mut self, id: WorkerId, directions: [bool; 2]) {
        let cut = &mut self.sessions[id.0 as usize].cut;
        *cut = [cut[UP] | directions[UP], cut[DOWN] | directions[DOWN]];
        self.after(KEEPALIVE, SimEvent::Closed(id));
    }
}
