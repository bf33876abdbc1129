"""The methods on offer. Tests hold each to the order conditions of its stated orders."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial import Polynomial

from node_cli.ode.tableau import Tableau, square

# fmt: off


def _euler() -> Tableau:
    return Tableau("euler", 1, square([]), np.array([1.0]), np.array([[1.0]]), 1)


def _midpoint() -> Tableau:
    return Tableau("midpoint", 2, square([[1/2]]), np.array([0.0, 1]), np.array([[1.0, -1], [0, 1]]), 2)


def _heun() -> Tableau:
    return Tableau("heun", 2, square([[1]]), np.array([1/2, 1/2]), np.array([[1, -1/2], [0, 1/2]]), 2)


def _rk4() -> Tableau:
    dense = np.array([[1, -3/2, 2/3], [0, 1, -2/3], [0, 1, -2/3], [0, -1/2, 2/3]])
    return Tableau("rk4", 4, square([[1/2], [0, 1/2], [0, 0, 1]]), np.array([1/6, 1/3, 1/3, 1/6]), dense, 3)


@cache
def three_eighths_rule() -> Tableau:
    b = np.array([1, 3, 3, 1]) / 8
    return Tableau("rk4", 4, square([[1/3], [-1/3, 1], [1, -1, 1]]), b, b[:, None], 1)


def _bosh3() -> Tableau:
    """Bogacki and Shampine (1989), with the cubic Hermite dense output."""
    a = square([[1/2], [0, 3/4], [2/9, 1/3, 4/9]])
    dense = np.array([[1, -4/3, 5/9], [0, 1, -2/3], [0, 4/3, -8/9], [0, -1, 1]])
    return Tableau("bosh3", 3, a, a[-1], dense, 3, a[-1] - [7/24, 1/4, 1/3, 1/8], 3)


def _dopri5() -> Tableau:
    """Dormand and Prince (1980), with Shampine's (1986) dense output."""
    a = square([
        [1/5],
        [3/40, 9/40],
        [44/45, -56/15, 32/9],
        [19372/6561, -25360/2187, 64448/6561, -212/729],
        [9017/3168, -355/33, 46732/5247, 49/176, -5103/18656],
        [35/384, 0, 500/1113, 125/192, -2187/6784, 11/84],
    ])
    embedded = [5179/57600, 0, 7571/16695, 393/640, -92097/339200, 187/2100, 1/40]
    dense = np.array([
        [1, -8048581381/2820520608, 8663915743/2820520608, -12715105075/11282082432],
        [0, 0, 0, 0],
        [0, 131558114200/32700410799, -68118460800/10900136933, 87487479700/32700410799],
        [0, -1754552775/470086768, 14199869525/1410260304, -10690763975/1880347072],
        [0, 127303824393/49829197408, -318862633887/49829197408, 701980252875/199316789632],
        [0, -282668133/205662961, 2019193451/616988883, -1453857185/822651844],
        [0, 40617522/29380423, -110615467/29380423, 69997945/29380423],
    ])
    return Tableau("dopri5", 5, a, a[-1], dense, 4, a[-1] - embedded, 5)


def _tsit5() -> Tableau:
    """Tsitouras (2011)."""
    a = square([
        [0.161],
        [-0.008480655492356989, 0.335480655492357],
        [2.8971530571054935, -6.359448489975075, 4.3622954328695815],
        [5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525],
        [5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401, -0.028269050394068383],
        [0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081,
         2.324710524099774],
    ])
    error = np.array([
        -0.00178001105222577714, -0.0008164344596567469, 0.007880878010261995, -0.1447110071732629,
        0.5823571654525552, -0.45808210592918697, 1/66,
    ])
    dense = np.array([
        [1, -2.763706197274826, 2.9132554618219126, -1.0530884977290216],
        [0, 0.1317, -0.2234, 0.1017],
        [0, 3.9302962368947516, -5.941033872131505, 2.490627285651253],
        [0, -12.411077166933676, 30.33818863028232, -16.548102889244902],
        [0, 37.50931341651104, -88.1789048947664, 47.37952196281928],
        [0, -27.896526289197286, 65.09189467479366, -34.87065786149661],
        [0, 1.5, -4, 2.5],
    ])
    return Tableau("tsit5", 5, a, a[-1], dense, 4, error, 5)


def _stiff() -> Tableau:
    """The ESDIRK of Kennedy and Carpenter's (2003) ARK4(3)6L[2]SA: L-stable and stiffly accurate."""
    a = square([
        [1/4, 1/4],
        [8611/62500, -1743/31250, 1/4],
        [5012029/34652500, -654441/2922500, 174375/388108, 1/4],
        [15267082809/155376265600, -71443401/120774400, 730878875/902184768, 2285395/8070912, 1/4],
        [82889/524892, 0, 15625/83664, 69875/102672, -2260/8211, 1/4],
    ])
    embedded = [
        4586570599/29645900160, 0, 178811875/945068544, 814220225/1159782912, -3700637/11593932, 61727/225920,
    ]
    dense = np.array([
        [6943876665148/7220017795957, -54480133/30881146, 6818779379841/7100303317025],
        [0, 0, 0],
        [7640104374378/9702883013639, -11436875/14766696, 2173542590792/12501825683035],
        [-20649996744609/7521556579894, 174696575/18121608, -31592104683404/5083833661969],
        [8854892464581/2390941311638, -12120380/966161, 61146701046299/7138195549469],
        [-11397109935349/6675773540249, 3843/706, -17219254887155/4939391667607],
    ])
    return Tableau("stiff", 4, a, a[-1], dense, 3, a[-1] - embedded, 4)


# fmt: on


def _dopri8() -> Tableau:
    """Hairer's DOP853, from SciPy's table. Its three stages for the dense output are always taken."""
    from scipy.integrate import DOP853

    a = square([*DOP853.A[1:], DOP853.B, *DOP853.A_EXTRA])
    b, first, last = a[12], np.eye(16)[0], np.eye(16)[12]
    x = Polynomial([0, 1])
    dense, factor = np.zeros((16, 7)), Polynomial([1])
    for i, weights in enumerate([b, first - b, 2 * b - first - last, *DOP853.D]):
        factor = factor * (1 - x if i % 2 else x)
        dense[:, : i + 1] += np.outer(weights, factor.coef[1:].astype(np.float64))
    return Tableau("dopri8", 8, a, b, dense, 7, np.pad(DOP853.E5, (0, 3)), 8, np.pad(DOP853.E3, (0, 3)))


TABLEAUS: dict[str, Callable[[], Tableau]] = {
    build.__name__[1:]: cache(build)
    for build in (_dopri5, _tsit5, _bosh3, _dopri8, _stiff, _rk4, _heun, _midpoint, _euler)
}
