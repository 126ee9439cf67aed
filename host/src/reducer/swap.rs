//! Changes the hook in a live job.

use super::traffic::TrafficWatch;
use super::{Reducer, handover, setup};
use crate::agreement::verify;
use crate::{Claims, Config, Error, Result};

impl Reducer {
    /// Changes to another hook or other options, between steps. The residual passes to the new
    /// hook, or into the next result if that keeps none. If the new hook fails to load on any
    /// rank, the old one stays on all.
    pub fn swap(&mut self, config: &Config) -> Result<()> {
        self.swap_if(Ok(config), |_| Ok(()))
    }

    /// The same, with this rank's own reasons to refuse.
    pub(crate) fn swap_if(
        &mut self,
        config: Result<&Config>,
        accept: impl FnOnce(Claims) -> Result<()>,
    ) -> Result<()> {
        // With the old hook's faults brought out first, they can't be laid on the new one.
        self.synchronize()?;
        self.all_succeed("a swap", Ok(()))?;
        let transport = &mut *self.lanes.first()?.transport;
        let parameters = &self.director.job().parameters;
        let loaded = config
            .and_then(|config| setup::load_hook(config, parameters, transport, &self.settings))
            .and_then(|loaded| accept(loaded.0.guest.claims).map(|()| loaded));
        match verify(
            transport,
            loaded.as_ref().map(|(_, manifest)| manifest.clone()).map_err(Error::clone),
        ) {
            Err(error @ Error::Transport(_)) => return self.lanes.remember(Err(error)),
            verified => verified?,
        }

        let mut old = self.director.replace_hook(loaded?.0);
        let director = &mut self.director;
        let (from, to) = (old.guest.job_mut(), director.hook.guest.job_mut());
        std::mem::swap(&mut from.state, &mut to.state);
        std::mem::swap(&mut from.values, &mut to.values);
        std::mem::swap(&mut from.metrics, &mut to.metrics);
        to.epoch = from.epoch;
        director.is_taking_over = handover::begin(to, &old.identity, &director.hook.identity)
            || to.state.may_hold_inherited;
        self.traffic = TrafficWatch::default();
        self.lanes.at_home().for_each(|lane| lane.forget_hook());
        self.agree_on_kernels()
    }
}
