//! Changes the hook in a live job.

use super::Reducer;
use super::traffic::TrafficWatch;
use crate::agreement::verify;
use crate::job::Job;
use crate::job::scope::route_of_metric;
use crate::route::{load_hooks, needing_mean_residual};
use crate::step::Dispatcher;
use crate::{Config, Error, Result, Value};

impl Reducer {
    /// Changes to another hook or other options, between steps. The mean of the ranks' residuals
    /// passes to the new hook, or into the next result if that keeps none. If the new hook fails to
    /// load on any rank, the old one stays on all.
    pub fn swap(&mut self, config: &Config) -> Result<()> {
        self.swap_spread_over(config, 1)
    }

    /// The same, and a residual that the new hook doesn't keep goes into so many results in equal
    /// shares. All at once, gradient clipping would throw most of it away.
    pub fn swap_spread_over(&mut self, config: &Config, steps: u64) -> Result<()> {
        self.swap_if(Ok((config, steps)), |_| Ok(()))
    }

    /// Like a swap to the same hook, in which the other options stay as they are.
    pub fn set_options<'a>(
        &mut self,
        options: impl IntoIterator<Item = (&'a str, Value)>,
    ) -> Result<()> {
        self.swap(&self.config_with(options))
    }

    pub(crate) fn config_with<'a>(
        &self,
        options: impl IntoIterator<Item = (&'a str, Value)>,
    ) -> Config {
        let hooks = &self.dispatcher.router.hooks;
        let mut config = hooks.config.clone();
        // The files may have changed since they were loaded.
        config.sha256 = Some(hooks.identity.sha256.clone());
        for (rule, loaded) in config.rules.iter_mut().zip(&hooks.identity.rules) {
            rule.sha256 = Some(loaded.hook.sha256.clone());
        }
        options.into_iter().fold(config, |config, (name, value)| config.option(name, value))
    }

    /// A swap with this rank's own reasons to refuse. If a new hook applies momentum, `accept` gets
    /// the parameters that it would apply it to.
    pub(crate) fn swap_if(
        &mut self,
        request: Result<(&Config, u64)>,
        accept: impl FnOnce(&[usize]) -> Result<()>,
    ) -> Result<()> {
        let _mode = crate::float_mode::standard();
        // With the old hook's faults brought out first, they can't be laid on the new one.
        self.synchronize()?;
        let all_steps = self.share("a swap", Ok(request.as_ref().ok().map(|&(_, steps)| steps)))?;
        let config = request.and_then(|(config, steps)| match steps {
            1.. if all_steps.iter().flatten().all(|&other| other == steps) => Ok(config),
            _ => Err(Error::Usage(
                "spread_over must be at least 1 step, and the same on all ranks".into(),
            )),
        });
        let Job { parameters, topology, .. } = &self.dispatcher.job;
        let job = self.settings.job(parameters, topology);
        let loaded = config
            .and_then(|config| self.check_between(config).map(|()| config))
            .and_then(|config| load_hooks(config, job))
            .and_then(|loaded| match loaded.0.claims().applies_momentum {
                true => accept(&loaded.0.governed(&loaded.1)).map(|()| loaded),
                false => Ok(loaded),
            });
        let manifest = loaded.as_ref().map(|(.., manifest)| manifest.clone()).map_err(Error::clone);
        let verified = verify(&mut **self.world.lock(), manifest);
        match verified {
            Err(error @ Error::Transport(_)) => {
                return self.dispatcher.group.lanes.remember(Err(error));
            }
            verified => verified?,
        }

        let (hooks, Job { scopes, .. }, _) = loaded?;
        let old = self.dispatcher.replace_hooks(hooks, scopes);
        let Dispatcher { job, router, .. } = &mut self.dispatcher;
        let was_linear = old.routes[0].guest.claims.is_linear;
        let moved = needing_mean_residual(job, &old.identity, was_linear, &router.hooks);
        drop(old);
        // A rule that has stayed as it was goes on counting.
        job.metrics.retain(|name, _| (1..job.scopes.all.len()).contains(&route_of_metric(name)));
        // New options alone leave a payout that is under way as it is.
        if let Some(steps) = all_steps[0].filter(|&steps| !moved.is_empty() || steps > 1) {
            job.state.spread_payouts(steps);
        }
        self.traffic = TrafficWatch::default();
        self.agree_on_kernels()?;
        self.warn_of_other_between()?;
        self.dispatcher.level_residuals(&moved)
    }
}
