"""The options of a `Manifold`. The defaults need no tuning.

"The paper" is Aumentado-Armstrong and Siddiqi, *Stochastic Heat Kernel Estimation on Sampled Manifolds*.
`Settings.paper()` selects its algorithm.
"""

from dataclasses import dataclass, field
from numbers import Real
from typing import Literal

from ._util.checks import check_choice, check_count, check_positive


@dataclass(frozen=True)
class ChartSettings:
    """Options of the charts, which are the local parametrisations of the manifold in which walkers move.

    Args:
        neighbours: Number of points that a cloud's chart is fitted to (the paper's k), at least 3. None derives it
            from the dimension.
        rings: Number of vertex rings that a mesh's chart is fitted to, if `mesh="fitted"`.
        mesh: Whether walkers on a mesh use its own "triangles", or quadratic charts "fitted" to its vertex rings.
        sharing: The paper's ℓ: one fitted chart serves its k / ℓ nearest points. None fits one chart per point.
        coarsen: Whether a dense cloud or mesh may be solved on coarser levels, where its shape and the time allow it.

    Example:
        >>> Settings(charts=ChartSettings(mesh="fitted", rings=3)).charts.rings
        3
    """

    neighbours: int | None = None
    rings: int = 2
    mesh: Literal["triangles", "fitted"] = "triangles"
    sharing: float | None = None
    coarsen: bool = True

    def __post_init__(self) -> None:
        if self.neighbours is not None:
            check_count("neighbours", self.neighbours, minimum=3)
        check_count("rings", self.rings)
        check_choice("mesh", self.mesh, "triangles", "fitted")
        check_positive("sharing", self.sharing)


@dataclass(frozen=True)
class WalkSettings:
    """Options of the simulation of Brownian motion. Times are in the user's units of squared length.

    Args:
        integrator: "euler" (Euler-Maruyama) or "srk" (Rößler's stochastic Runge-Kutta).
        lookup: Whether a walker finds its next chart along the neighbour "graph", or among all points by "faiss" (on a
            GPU, by a similar search that stays on the device). "faiss" needs `ChartSettings(mesh="fitted")`.
        step: Duration of one step (the paper's h_s). None uses each chart's own step, or `jump / 100` if charts change
            only at jumps. The step is then shortened where it would leave the region in which its chart is accurate.
        step_scale: Factor on the steps that `step` does not specify.
        jump: Time between changes of chart (the paper's T_δ). None changes after every step with `lookup="graph"`,
            and after twice the squared sample spacing with `lookup="faiss"`.
        flat_after: The paper's τ, as a fraction of the longest time. Later steps ignore the metric of the charts.
            None never ignores it.
        compile: Whether to use the compiled step always (True), never (False), or for a call that would take about a
            second or more eagerly (None).
        distributed: Whether to divide the walkers among the ranks of `torch.distributed`. All ranks must then make the
            same calls.

    Example:
        >>> Settings(walk=WalkSettings(step_scale=0.5, compile=False)).walk.step_scale
        0.5
    """

    integrator: Literal["euler", "srk"] = "euler"
    lookup: Literal["graph", "faiss"] = "graph"
    step: float | None = None
    step_scale: float = 1.0
    jump: float | None = None
    flat_after: float | None = None
    compile: bool | None = None
    distributed: bool = False

    def __post_init__(self) -> None:
        check_choice("integrator", self.integrator, "euler", "srk")
        check_choice("lookup", self.lookup, "graph", "faiss")
        check_choice("compile", self.compile, None, True, False)
        for name in ("step", "step_scale", "jump", "flat_after"):
            check_positive(name, getattr(self, name))


@dataclass(frozen=True)
class EstimatorSettings:
    """Options of the estimator that converts the positions of walkers into a density.

    Args:
        kind: "compensated" stops the walk early, and a smoothing kernel supplies the remaining time. "kde" is the
            paper's kernel density estimate (its eq. 4).
        smoothing: Fraction of each time, in (0, 1], that the compensated estimator leaves to its smoothing kernel.
        eta: The paper's η_h, a length in the user's units. The KDE of W walkers in d dimensions has the bandwidth
            η_h W^(-1/(4+d)). None calibrates it on the first tenth of the times. Needs `kind="kde"`.
        share: Fraction of the points, in (0, 1], at which the KDE is evaluated (the paper's r). The other values are
            interpolated. A value below 1 needs `kind="kde"`.
        symmetric: Whether to average K(x, y) and K(y, x) where both x and y are sources.
        window: Length of a Savitzky-Golay filter over log time, as a fraction in (0, 1] of the number of times. None
            disables the filter.

    Example:
        >>> Settings(estimator=EstimatorSettings("kde", eta=0.5)).estimator.kind
        'kde'
    """

    kind: Literal["compensated", "kde"] = "compensated"
    smoothing: float = 1 / 3
    eta: float | None = None
    share: float = 1.0
    symmetric: bool = False
    window: float | None = None

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, "compensated", "kde")
        check_positive("eta", self.eta)
        for name in ("smoothing", "share", "window"):
            check_positive(name, getattr(self, name), maximum=1)
        if self.kind != "kde" and (self.eta is not None or self.share < 1):
            raise ValueError(
                f"eta and share apply only to the kernel density estimate, got eta={self.eta} and share={self.share} "
                f"with kind={self.kind!r}: set kind='kde', or omit them"
            )


@dataclass(frozen=True)
class LaplacianSettings:
    """Options of the discrete Laplacian of a mesh.

    Args:
        operator: Cotangent weights on the intrinsic "delaunay" triangulation, "cotangent" weights on the given
            triangulation, or "belkin" for the Gaussian weights of Belkin, Sun and Wang.
        width: The time h of the Gaussian exp(-|x - y|² / 4h) of "belkin", in units of the squared sample spacing.

    Example:
        >>> Settings(laplacian=LaplacianSettings("cotangent")).laplacian.operator
        'cotangent'
    """

    operator: Literal["delaunay", "cotangent", "belkin"] = "delaunay"
    width: float = 0.5

    def __post_init__(self) -> None:
        check_choice("operator", self.operator, "delaunay", "cotangent", "belkin")
        check_positive("width", self.width)


@dataclass(frozen=True)
class DataSettings:
    """Options for a cloud that is treated as data: it gets an adaptive kernel on its neighbour graph, and no charts.

    Args:
        kernel: Whether to treat a cloud as data always (True), never (False), or if no single dimension fits (None).
        neighbours: Number of neighbours of each point in the graph, at least 2.
        axes: Number of principal axes onto which points with at least twice as many coordinates are projected. More
            are used if the projection would not preserve the neighbours. None keeps all coordinates.
        alpha: Power of the density at both ends by which an affinity is divided, from 0 to 1.

    Example:
        >>> Settings(data=DataSettings(kernel=True, neighbours=15)).data.neighbours
        15
    """

    kernel: bool | None = None
    neighbours: int = 10
    axes: int | None = 50
    alpha: float = 1.0

    def __post_init__(self) -> None:
        check_choice("kernel", self.kernel, None, True, False)
        check_count("neighbours", self.neighbours, minimum=2)
        if self.axes is not None:
            check_count("axes", self.axes)
        if isinstance(self.alpha, bool) or not (isinstance(self.alpha, Real) and 0 <= float(self.alpha) <= 1):
            raise ValueError(f"alpha must be a number from 0 to 1, got {self.alpha!r}")


@dataclass(frozen=True)
class Settings:
    """All options of a `Manifold`, in frozen groups.

    Args:
        charts: Options of the charts.
        walk: Options of the simulation of Brownian motion.
        estimator: Options of the density estimator.
        laplacian: Options of a mesh's discrete Laplacian.
        progress: Whether to show progress bars always (True), never (False), or in an interactive session (None).
            False also hides the message that announces a compilation.
        data: Options for a cloud that is treated as data.

    Example:
        >>> Settings(walk=WalkSettings(integrator="srk"), progress=False).walk.integrator
        'srk'
    """

    charts: ChartSettings = field(default_factory=ChartSettings)
    walk: WalkSettings = field(default_factory=WalkSettings)
    estimator: EstimatorSettings = field(default_factory=EstimatorSettings)
    laplacian: LaplacianSettings = field(default_factory=LaplacianSettings)
    progress: bool | None = None
    data: DataSettings = field(default_factory=DataSettings)

    def __post_init__(self) -> None:
        if self.data.kernel and (chart_options := self._list_chart_options()):
            raise ValueError(
                f"DataSettings(kernel=True) makes no charts, but they are needed by {', '.join(chart_options)}: "
                "omit those options, or set kernel=None"
            )
        if self.walk.lookup == "faiss" and self.charts.mesh != "fitted":
            raise ValueError("lookup='faiss' needs fitted charts: set ChartSettings(mesh='fitted')")

    @property
    def needs_charts(self) -> bool:
        """Whether an option is set that applies only to charts, or to walkers on charts."""
        return bool(self._list_chart_options())

    def _list_chart_options(self) -> list[str]:
        """Return the options that are set and need charts, each as "group.name=value"."""
        numeric_options = {
            "charts.neighbours": self.charts.neighbours,
            "charts.sharing": self.charts.sharing,
            "walk.step": self.walk.step,
            "walk.jump": self.walk.jump,
            "walk.flat_after": self.walk.flat_after,
        }
        options = [f"{name}={value}" for name, value in numeric_options.items() if value is not None]
        if self.walk.lookup == "faiss":
            options.append("walk.lookup='faiss'")
        if self.estimator.kind == "kde":
            options.append("estimator.kind='kde'")
        return options

    @classmethod
    def paper(
        cls,
        *,
        step: float | None = None,
        jump: float | None = None,
        neighbours: int | None = 10,
        integrator: Literal["euler", "srk"] = "euler",
        flat_after: float | None = 0.05,
        eta: float | None = None,
        sharing: float | None = None,
        share: float = 1.0,
    ) -> "Settings":
        """Return the settings of the paper's algorithm, with safeguards that keep walkers on the shape.

        By default, `step` and `jump` have the same ratio to the squared sample spacing as on the paper's sphere, which
        has 500 points, h_s = 5e-4 and T_δ = 0.05.

        Args:
            step: Duration of one step (h_s).
            jump: Time between changes of chart (T_δ).
            neighbours: Number of points that a cloud's chart is fitted to (k).
            integrator: "euler" (Euler-Maruyama) or "srk" (stochastic Runge-Kutta).
            flat_after: Fraction of the longest time after which steps ignore the metric of the charts (τ).
            eta: Factor of the KDE's bandwidth (η_h). None calibrates it.
            sharing: One chart serves its `neighbours / sharing` nearest points (ℓ). None fits one chart per point.
            share: Fraction of the points at which the KDE is evaluated (r).

        Returns:
            Settings with fitted charts, no coarsening, the "faiss" lookup, and a symmetrised KDE that is smoothed over
            time.

        Example:
            >>> settings = Settings.paper(step=5e-4, jump=0.05)
            >>> settings.charts.mesh, settings.walk.lookup, settings.estimator.kind
            ('fitted', 'faiss', 'kde')
        """
        return cls(
            ChartSettings(neighbours=neighbours, mesh="fitted", sharing=sharing, coarsen=False),
            WalkSettings(integrator, "faiss", step=step, jump=jump, flat_after=flat_after),
            EstimatorSettings("kde", eta=eta, share=share, symmetric=True, window=0.1),
        )
