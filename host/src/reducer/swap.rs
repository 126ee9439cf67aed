//! Changes the hook in a live job.

use super::Reducer;
use super::traffic::TrafficWatch;
use crate::agreement::verify;
use crate::job::Job;
use crate::route::load_hook;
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
        let transport = self.dispatcher.group.control.transport.clone();
        let job = self.settings.job(&self.dispatcher.job.parameters, &transport);
        let loaded = config
            .and_then(|config| load_hook(config, job))
            .and_then(|loaded| accept(loaded.0.guest.claims).map(|()| loaded));
        let manifest = loaded.as_ref().map(|(.., manifest)| manifest.clone()).map_err(Error::clone);
        match verify(&mut **transport.lock(), manifest) {
            Err(error @ Error::Transport(_)) => {
                return self.dispatcher.group.lanes.remember(Err(error));
            }
            verified => verified?,
        }

        let (hook, Job { visible, .. }, _) = loaded?;
        self.dispatcher.replace_hook(hook, visible);
        self.traffic = TrafficWatch::default();
        self.agree_on_kernels()
    }
}
