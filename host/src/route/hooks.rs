//! A config's hooks once they have started, and which of them are still at work.

use std::sync::Arc;

use crate::checkpoint::Identity;
use crate::job::Job;
use crate::limits::{Meter, Scale};
use crate::sandbox::{Guest, HookFile};
use crate::{Claims, Config, Error, Level, Result};

/// A hook for some of the parameters, which the job's scope of the same number lists.
pub struct Route {
    pub guest: Guest,
    pub file: HookFile,
    pub(super) config: Config,
    /// The hook has failed, and the host averages in its place.
    pub has_fallen_back: bool,
    /// Other routes have taken every parameter that it could have had.
    pub is_idle: bool,
}

pub struct Hooks {
    /// The config's own hook, and then its rules'.
    pub routes: Vec<Route>,
    /// To follow "the hook", where it may be any of them.
    pub name: Arc<str>,
    pub identity: Identity,
    pub config: Config,
}

impl Route {
    pub fn name(&self) -> &str {
        &self.guest.description.name
    }

    pub fn is_working(&self) -> bool {
        !self.has_fallen_back && !self.is_idle
    }
}

impl Hooks {
    /// The claims of the hooks that still get gradients.
    pub fn working(&self) -> impl Iterator<Item = Claims> {
        self.routes.iter().filter(|route| route.is_working()).map(|route| route.guest.claims)
    }

    pub fn have_fallen_back(&self) -> bool {
        self.working().next().is_none()
    }

    /// What they promise together.
    pub fn claims(&self) -> Claims {
        let claims =
            self.routes.iter().filter(|route| !route.is_idle).map(|route| route.guest.claims);
        claims.reduce(Claims::combine).unwrap_or_default()
    }

    pub fn reads_values(&self) -> bool {
        self.routes.iter().any(|route| route.guest.reads_values())
    }

    /// An idle route counts, since it may be at work on other ranks.
    pub fn read_timings(&self) -> bool {
        self.routes.iter().any(|route| route.guest.claims.reads_timings && !route.has_fallen_back)
    }

    /// None where the host averages.
    pub fn route_of(&self, job: &Job, parameter: usize) -> Option<&Route> {
        let route = &self.routes[job.scopes.route_of(parameter)?];
        route.is_working().then_some(route)
    }

    /// The parameters whose gradients get momentum from a hook, or if none do, all that hooks see.
    pub fn momentum_parameters(&self, job: &Job) -> Vec<usize> {
        let routes = self.routes.iter().zip(&job.scopes.all);
        let alike = routes.filter(|(route, _)| {
            route.guest.claims.applies_momentum == self.claims().applies_momentum
        });
        alike.flat_map(|(_, scope)| scope.parameters.clone()).collect()
    }

    /// Says whose error it is, if that could be in doubt.
    pub fn blame(&self, route: usize, error: Error) -> Error {
        let name = self.routes[route].name();
        match route {
            0 if self.routes.len() == 1 => error,
            0 => error.reworded(|cause| format!("in {name}, outside the rules: {cause}")),
            _ => error.reworded(|cause| format!("in {name}, of rule {route}: {cause}")),
        }
    }

    pub fn meter(&self, route: usize, job: &Job, bucket_elements: usize) -> Meter {
        let scope = &job.scopes.all[route];
        let scale = Scale {
            world_size: job.world_size,
            model_parameters: scope.visible.len(),
            model_elements: scope.visible_elements,
            bucket_elements,
        };
        Meter::new(&self.routes[route].config.limits, scale)
    }

    /// Starts the hooks that are still working anew. Another's failure may have trapped them in a
    /// call, and each rank's have got to another bucket.
    pub fn restart(&mut self, job: &mut Job) -> Result<()> {
        for (number, route) in self.routes.iter_mut().enumerate() {
            if route.is_working() {
                route.guest = Guest::start(&route.file, &route.config, job.context(number, 0))?;
            }
        }
        Ok(())
    }

    /// Users mistake a hook that waits for one that doesn't work.
    pub fn warn_of_warm_ups(&self, job: &Job) {
        let mut warned = Vec::new();
        for route in self.routes.iter().filter(|route| !route.is_idle) {
            let (start, name) = (route.guest.claims.first_compressed_step, route.name());
            if job.step() < start && !warned.contains(&(start, name)) {
                warned.push((start, name));
                let message = format!(
                    "the hook {name} sends whole gradients until step {start}, and the job is at step {}; `gradhook inspect` lists the option that sets this",
                    job.step()
                );
                (job.logger)(Level::Warning, &message);
            }
        }
    }
}
