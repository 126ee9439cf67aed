//! Changes the hook in a live job.

use std::collections::BTreeSet;

use super::Reducer;
use super::traffic::TrafficWatch;
use crate::checkpoint::Identity;
use crate::comm::verify;
use crate::guards::{flush, residuals};
use crate::job::Job;
use crate::job::splitter::StepBytes;
use crate::job::state::RESIDUAL;
use crate::route::{
    Hooks, Router, changing_hooks, load_hooks, needing_mean_residual, sending_more, warming_up,
};
use crate::runtime::Runtime;
use crate::{Config, Error, Result, Value};

impl Reducer {
    /// Changes to another hook or other options, between steps. The host adds the mean of the
    /// ranks' residuals to the next results, in shares too small for gradient clipping to cut. If the
    /// new hook fails to load on any rank, the old one stays on all.
    pub fn swap(&mut self, config: &Config) -> Result<()> {
        self.swap_if(Ok((config, None)), |_| Ok(()))
    }

    /// The same, and what the host pays goes into so many results in equal shares. With 1, a new
    /// hook that keeps a residual gets it all at once.
    pub fn swap_spread_over(&mut self, config: &Config, steps: u64) -> Result<()> {
        self.swap_if(Ok((config, Some(steps))), |_| Ok(()))
    }

    /// Like a swap to the same hook, in which the other options stay as they are.
    pub fn set_options<'a>(
        &mut self,
        options: impl IntoIterator<Item = (&'a str, Value)>,
    ) -> Result<()> {
        self.swap(&self.config_with(options))
    }

    /// The reducer's config, with some options set.
    #[doc(hidden)]
    pub fn config_with<'a>(&self, options: impl IntoIterator<Item = (&'a str, Value)>) -> Config {
        let config = pinned_config(&self.rt.router.hooks);
        options.into_iter().fold(config, |config, (name, value)| config.option(name, value))
    }

    /// A swap with this rank's own reasons to refuse. If a new hook applies momentum, `accept` gets
    /// the parameters that it would apply it to.
    #[doc(hidden)]
    pub fn swap_if(
        &mut self,
        request: Result<(&Config, Option<u64>)>,
        accept: impl FnOnce(&[usize]) -> Result<()>,
    ) -> Result<()> {
        let _mode = crate::float_mode::standard();
        // With the old hook's faults brought out first, they can't be laid on the new one.
        self.synchronize()?;
        let all_steps = self.share("a swap", Ok(request.as_ref().ok().map(|&(_, steps)| steps)))?;
        let config = request.and_then(|(config, steps)| match steps {
            None | Some(1..) if all_steps.iter().flatten().all(|&other| other == steps) => {
                Ok(config)
            }
            _ => Err(Error::Usage(
                "spread_over must be at least 1 step, and the same on all ranks".into(),
            )),
        });
        let job = self.settings.job(&self.rt.job.parameters, &self.rt.job.topology);
        let loaded = config
            .and_then(|config| self.check_between(config).map(|()| config))
            .and_then(|config| load_hooks(config, job))
            .and_then(|loaded| match loaded.0.claims().applies_momentum {
                true => accept(&loaded.0.momentum_parameters(&loaded.1)).map(|()| loaded),
                false => Ok(loaded),
            });
        let manifest = loaded.as_ref().map(|(.., manifest)| manifest.clone()).map_err(Error::clone);
        let verified = verify(&mut **self.rt.comm.world.lock(), manifest);
        self.rt.comm.or_abort(verified)??;

        let (hooks, Job { scopes, .. }, _) = loaded?;
        let old = std::mem::replace(&mut self.rt.router, Router::new(hooks)).hooks;
        self.rt.job.scopes = scopes;
        self.rt.lanes.idle().for_each(|lane| lane.forget_hook());
        self.restart_at(self.rt.job.steps.resumed(), &old.identity);
        let (old_config, was_linear) = (pinned_config(&old), old.routes[0].guest.claims.is_linear);
        let old_identity = old.identity.clone();
        drop(old);
        // A rule that has stayed as it was goes on counting. So does a hook that changes its method
        // in mid-run, since its metrics say what it has yet to do with its state.
        let claims = self.rt.router.hooks.routes[0].guest.claims;
        let (job, keeps_all) = (&mut self.rt.job, claims.reads_timings || claims.may_gather);
        job.metrics.retain(|name, _| keeps_all || job.scopes.is_rules_metric(name));
        self.traffic = TrafficWatch::default();
        self.agree_on_kernels()?;
        self.warn_of_other_between()?;

        let spread_over = all_steps[0].flatten();
        let for_host = match spread_over {
            Some(1) => BTreeSet::new(),
            _ => self.residuals_that_may_burst(&old_identity, &old_config)?,
        };
        self.hand_over_residuals(&old_identity, was_linear, for_host)?;
        spread_over.into_iter().for_each(|steps| flush::spread(&mut self.rt.job, steps));
        Ok(())
    }

    /// Goes on from a step, with the state that `earlier` has left in the job.
    pub(super) fn restart_at(&mut self, step: u64, earlier: &Identity) {
        self.journal.close();
        let Runtime { job, router, lanes, comm } = &mut self.rt;
        job.steps.restart_at(step);
        let Hooks { identity, routes, .. } = &router.hooks;
        if earlier != identity || routes.iter().any(|route| route.has_fallen_back) {
            job.last_step_bytes = StepBytes::default();
        }
        // What earlier steps did is no longer in the state.
        lanes.idle().for_each(|lane| _ = lane.backend.take_faults(true));
        if router.take_over(job, earlier) {
            self.guards.norm_schedule.restart();
        }
        router.continue_step(job);
        (self.guards.layers, self.guards.backup_memory, comm.is_stateless) = Default::default();
        (self.guards.timer, job.timings) = Default::default();
    }

    /// A checkpoint doesn't say how much its options sent, so the host pays under any others.
    pub(super) fn hand_over_loaded_residuals(
        &mut self,
        saved: &Identity,
        was_linear: bool,
    ) -> Result<()> {
        let Runtime { job, router, .. } = &self.rt;
        let for_host = changing_hooks(job, [saved, &router.hooks.identity], |old, new| {
            (&old.name, &old.options) != (&new.name, &new.options)
        });
        self.hand_over_residuals(saved, was_linear, for_host)
    }

    /// The parameters that get another hook, or the same one sending much more.
    fn residuals_that_may_burst(
        &mut self,
        old: &Identity,
        old_config: &Config,
    ) -> Result<BTreeSet<usize>> {
        let Runtime { job, router, .. } = &self.rt;
        let hooks = [old, &router.hooks.identity];
        let mut retuned = changing_hooks(job, hooks, |old, new| {
            old.name == new.name && (&old.sha256, &old.options) != (&new.sha256, &new.options)
        });
        retuned.retain(|&index| job.slot(index, RESIDUAL).is_some());
        let new_job = || self.settings.silent_job(&job.parameters, (*job.topology).clone());
        let growing =
            sending_more(job, retuned, [old_config, &pinned_config(&router.hooks)], new_job);
        let mut all = changing_hooks(job, hooks, |old, new| old.name != new.name);
        all.extend(self.share("a swap", Ok(growing))?.into_iter().flatten());
        Ok(all)
    }

    /// The host takes those `for_host`, and any that a warm-up would hold back.
    fn hand_over_residuals(
        &mut self,
        old: &Identity,
        was_linear: bool,
        mut for_host: BTreeSet<usize>,
    ) -> Result<()> {
        let Runtime { job, router, .. } = &self.rt;
        for_host.extend(warming_up(job, &router.hooks));
        let for_hooks = &needing_mean_residual(job, old, was_linear, &router.hooks) - &for_host;
        flush::start(&mut self.rt, &mut self.guards.norm_schedule, &for_host)?;
        Ok(residuals::average_for_handover(&mut self.rt, &for_hooks)?)
    }
}

/// For the very hooks that are running, whose files may have changed or gone since.
fn pinned_config(hooks: &Hooks) -> Config {
    let mut config = hooks.config.clone();
    config.sha256 = Some(hooks.identity.sha256.clone());
    for (rule, loaded) in config.rules.iter_mut().zip(&hooks.identity.rules) {
        rule.sha256 = Some(loaded.hook.sha256.clone());
    }
    let files = hooks.routes.iter().map(|route| &route.file);
    config.contents = files.map(|file| (file.sha256.clone(), file.contents.clone())).collect();
    config
}
