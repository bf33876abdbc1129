"""An SBML model as states, constants, definitions and equations.

A symbol is a state if reactions, a rate rule or an event change it, a definition if an assignment rule
gives it, and otherwise a constant. A species' name means what it does in SBML's formulas: a concentration,
unless it has only substance units. Where its compartment changes size, the state is its amount.
"""

import math
from collections.abc import Collection, Iterable, Mapping

import libsbml

from node_cli.diagnostic import DiagnosticError, suggest
from node_cli.expressions.parser import Node
from node_cli.expressions.trees import ONE, name, number, rewritten, text
from node_cli.importer import terms
from node_cli.importer.experiment import Experiment
from node_cli.importer.mathml import MathReader
from node_cli.importer.sbml_file import Element, SbmlFile
from node_cli.importer.source import Source
from node_cli.importer.terms import ZERO, over, times


class SbmlModel:
    """The constructor writes the dynamics, and `finish` the values, some of which a caller may replace."""

    def __init__(
        self, file: SbmlFile, experiment: Experiment, tabled: Collection[str] = (), held: Collection[str] = ()
    ) -> None:
        """The caller declares the ids in `tabled`. Those in `held` are states even if nothing moves them."""
        self.file, self.experiment, self.elements = file, experiment, file.elements
        model, experiment.notes = file.model, experiment.notes + file.notes
        self.functions = {each.getId(): each for each in model.getListOfFunctionDefinitions()}
        self.rules = self._by_target((r.getVariable(), r) for r in model.getListOfRules())
        self.initial_assignments = self._by_target(
            (a.getSymbol(), a) for a in model.getListOfInitialAssignments()
        )
        self.assigned = {target for target, rule in self.rules.items() if rule.isAssignment()}
        self.set_by_events = {
            target
            for event in model.getListOfEvents()
            for target in self._by_target((a.getVariable(), a) for a in event.getListOfEventAssignments())
        }
        self.changing = {*self.rules, *self.set_by_events, *self._reacting(), *held} - self.assigned
        self.names = {each: experiment.names.of(each) for each in self.elements}
        self.names |= {
            each: experiment.names.fresh(f"{each}_now") for each in tabled if each in self.changing
        }
        self.amounts: dict[str, str] = {}  # The state of each species whose compartment changes size.
        self._rates: dict[str, str] = {}
        self.initials: dict[str, str] = {}  # The name of the value at the start, for what varies.
        self._write_definitions()
        self._write_states()
        self._write_equations()

    def symbol(self, identifier: str, source: Source) -> Node:
        if identifier in self.names:
            return name(self.names[identifier])
        if identifier == "time":
            return terms.TIME
        raise source.invalid(f"uses '{identifier}', which is not defined", suggest(identifier, self.names))

    def math(self, element: Element, source: Source, local: Mapping[str, Node] | None = None) -> Node:
        hoist = self.experiment.hoist
        reader = MathReader(source, self.symbol, self._rate_of, hoist, self.functions, local or {})
        return reader.read(element.getMath())

    def is_state(self, identifier: str) -> bool:
        return identifier in self.changing or identifier in self.amounts

    def is_species(self, identifier: str) -> bool:
        return isinstance(self.elements.get(identifier), libsbml.Species)

    def _by_target(self, pairs: Iterable[tuple[str, Element]]) -> dict[str, Element]:
        found = {}
        for target, element in (pair for pair in pairs if pair[1].isSetMath()):
            source = self.file.at(element, f"This {element.getElementName()}")
            if target not in self.elements or isinstance(self.elements[target], libsbml.Reaction):
                raise source.invalid(f"sets '{target}', which is no species, compartment or parameter")
            if target in found:
                raise source.invalid(f"sets '{target}' a second time")
            found[target] = element
        return found

    def _references(self, reaction: Element) -> list[tuple[str, Element]]:
        """Each with its sign."""
        return [
            *(("-", s) for s in reaction.getListOfReactants()),
            *(("+", s) for s in reaction.getListOfProducts()),
        ]

    def _reacting(self) -> set[str]:
        found = set()
        for reaction in self.file.model.getListOfReactions():
            for each in (reference.getSpecies() for _, reference in self._references(reaction)):
                if not self.is_species(each):
                    raise self.file.named(reaction).invalid(f"changes '{each}', which is no species")
                if self.elements[each].getBoundaryCondition():
                    continue
                if each in self.rules or self.elements[each].getConstant():
                    problem = f"changes '{each}', which is constant or has a rule"
                    raise self.file.named(reaction).invalid(problem, "Make that a boundary species.")
                found.add(each)
        return found

    def _rule(self, target: str) -> Node:
        return self.math(self.rules[target], self.file.at(self.rules[target], f"The rule for '{target}'"))

    def _write_definitions(self) -> None:
        define = self.experiment.define
        for target in (each for each in self.rules if each in self.assigned):
            if target in self.initial_assignments or target in self.set_by_events:
                raise self.file.named(self.elements[target]).invalid(
                    "has an assignment rule, and is also set"
                )
            define[self.names[target]] = self._rule(target)
        for reaction in self.file.model.getListOfReactions():
            law, new = reaction.getKineticLaw(), self.names[reaction.getId()]
            parameters = law.getListOfLocalParameters() if law.getLevel() > 2 else law.getListOfParameters()
            local = {each.getId(): self._local_parameter(reaction, each) for each in parameters}
            define[new] = self.math(law, self.file.named(reaction), local)

    def _local_parameter(self, reaction: Element, parameter: Element) -> Node:
        new = self.experiment.names.fresh(f"{reaction.getId()}_{parameter.getId()}")
        self._declare(new, self._stated(parameter, parameter.getValue() if parameter.isSetValue() else None))
        return name(new)

    def size_of(self, species: str) -> Node | None:
        """Its compartment, if its name means a concentration."""
        element = self.elements[species]
        compartment = self.elements.get(element.getCompartment())
        if not isinstance(compartment, libsbml.Compartment):
            raise self.file.named(element).invalid("is in no compartment of the model")
        if element.getHasOnlySubstanceUnits() or compartment.getSpatialDimensionsAsDouble() == 0:
            return None
        return name(self.names[compartment.getId()])

    def _write_states(self) -> None:
        experiment = self.experiment
        species = list(filter(self.is_species, self.elements))
        moving = {"t", *self._rates.values(), *(self.names[each] for each in (*self.changing, *species))}
        for each in dict.fromkeys([*species, *self.elements]):
            size = self.size_of(each) if self.is_species(each) and each not in self.rules else None
            if size is not None and experiment.reads(size) & moving:
                amount = self.amounts[each] = experiment.names.fresh(f"{each}_amount")
                experiment.define[self.names[each]] = over(name(amount), size)
            if self.is_state(each):
                experiment.states[self.state_of(each)] = ZERO  # Until `finish`.

    def state_of(self, identifier: str) -> str:
        return self.amounts.get(identifier, self.names[identifier])

    def _write_equations(self) -> None:
        experiment, flows = self.experiment, dict[str, list[terms.Signed]]()
        for reaction in self.file.model.getListOfReactions():
            rate, sides = name(self.names[reaction.getId()]), dict[str, list[str]]({"-": [], "+": []})
            for sign, reference in self._references(reaction):
                species, count = reference.getSpecies(), self._stoichiometry(reaction, reference)
                sides[sign].append(text(times(count, name(self.names[species]))))
                if not self.elements[species].getBoundaryCondition():
                    flows.setdefault(species, []).append((sign, times(count, rate)))
            experiment.comments[rate.name] = " -> ".join(map(" + ".join, sides.values())).strip()
        written = {
            self.state_of(e): self._equation(e, flows.get(e, [])) for e in self.elements if self.is_state(e)
        }
        experiment.equations |= {state: written[state] for state in experiment.states}

    def _stoichiometry(self, reaction: Element, reference: Element) -> Node:
        if reference.isSetStoichiometryMath():
            return self.math(reference.getStoichiometryMath(), self.file.named(reaction))
        identifier = reference.getId()
        if identifier in self.rules or identifier in self.initial_assignments or identifier in self.changing:
            return name(self.names[identifier])
        if not math.isfinite(count := reference.getStoichiometry()):
            where = f"'{reference.getSpecies()}' in the reaction '{reaction.getId()}'"
            self.experiment.notes.append(f"The stoichiometry of {where} is not given, and is taken as 1.")
            return ONE
        return over(number(count), number(reference.getDenominator()))

    def _equation(self, identifier: str, flows: list[terms.Signed]) -> Node:
        if identifier in self.rules:
            return self._rule(identifier)
        if not flows:
            return ZERO
        species, change = self.elements[identifier], terms.summed(flows)
        if factor := species.getConversionFactor() or self.file.model.getConversionFactor():
            change = times(self.symbol(factor, self.file.named(species)), change)
        return change if identifier in self.amounts else over(change, self.size_of(identifier) or ONE)

    def _rate_of(self, identifier: str, source: Source) -> Node:
        if identifier not in self.names or identifier in self.assigned:
            raise source.invalid(
                f"takes rateOf '{identifier}', which is not defined or has an assignment rule"
            )
        if identifier not in self._rates:
            self._rates[identifier] = self.experiment.names.fresh(f"{identifier}_rate")
        return name(self._rates[identifier])

    def _rate(self, identifier: str) -> Node:
        rate = self.experiment.equations[self.state_of(identifier)] if self.is_state(identifier) else ZERO
        if identifier not in self.amounts:
            return rate
        compartment = self.elements[identifier].getCompartment()
        if compartment in self.assigned:
            feature = "its rateOf taken, in a compartment with an assignment rule"
            raise self.file.named(self.elements[identifier]).unsupported(feature, "Write the rate out.")
        dilution = times(name(self.names[identifier]), self._rate(compartment))
        return over(terms.minus(rate, dilution), name(self.names[compartment]))

    def write_rates(self) -> None:
        self.experiment.define |= {new: self._rate(identifier) for identifier, new in self._rates.items()}

    def assignments(self, values: Mapping[str, Node]) -> dict[str, Node]:
        """The states, for new values of these symbols. A compartment that is resized keeps its amounts."""
        states = {
            self.state_of(each): times(value, self.size_of(each) or ONE) if each in self.amounts else value
            for each, value in values.items()
        }
        for each in (each for each in self.rules if self.is_species(each) and self.is_state(each)):
            size, compartment = self.size_of(each), self.elements[each].getCompartment()
            if size is not None and compartment in values:
                old = states.get(self.names[each], name(self.names[each]))
                states[self.names[each]] = over(times(old, size), values[compartment])
            elif size is not None and self.experiment.reads(size) & set(states):
                feature = "a rate rule, in a compartment that an event resizes through an assignment rule"
                raise self.file.named(self.elements[each]).unsupported(feature, "Let the event set the size.")
        return states

    def at_start(self, value: Node) -> Node:
        """The expression with the time and all that varies at their initial values."""
        self.write_rates()

        def initial(node: Node) -> Node | None:
            if node.op != "name" or not self.experiment.varies(node):
                return None
            if node != terms.TIME and node.name not in self.initials:
                self.initials[node.name] = self.experiment.names.fresh(f"{node.name}_initial")
            return ZERO if node == terms.TIME else name(self.initials[node.name])

        return rewritten(value, initial)

    def own_value(self, identifier: str) -> Node:
        """The initial value that the model gives."""
        if isinstance(value := self._own_value(identifier), DiagnosticError):
            raise value
        return value

    def _own_value(self, identifier: str) -> Node | DiagnosticError:
        element = self.elements[identifier]
        if (assignment := self.initial_assignments.get(identifier)) is not None:
            source = self.file.at(assignment, f"The initial assignment to '{identifier}'")
            return self.at_start(self.math(assignment, source))
        if self.is_species(identifier):
            return self._own_species_value(element)
        if isinstance(element, libsbml.Compartment):
            if not (element.isSetSize() or element.getSpatialDimensionsAsDouble() == 0):
                self.experiment.notes.append(f"The compartment '{identifier}' has no size, and is given 1.")
            return self._stated(element, element.getSize() if element.isSetSize() else 1)
        if isinstance(element, libsbml.SpeciesReference):
            return self._stated(element, element.getStoichiometry())
        return self._stated(element, element.getValue() if element.isSetValue() else None)

    def _own_species_value(self, species: Element) -> Node | DiagnosticError:
        is_amount, in_amounts = species.isSetInitialAmount(), self.size_of(species.getId()) is None
        concentration = species.getInitialConcentration() if species.isSetInitialConcentration() else None
        value = self._stated(species, species.getInitialAmount() if is_amount else concentration)
        if isinstance(value, DiagnosticError) or value == ZERO or is_amount == in_amounts:
            return value
        size = self.at_start(name(self.names[species.getCompartment()]))
        return over(value, size) if is_amount else times(value, size)

    def _stated(self, element: Element, value: float | None) -> Node | DiagnosticError:
        if value is None or math.isnan(value):
            return self.file.named(element).invalid("has no value", "Give it one, or an initial assignment.")
        if math.isinf(value):
            return self.file.named(element).unsupported(f"the value {value}", "Write a finite number.")
        return number(value)

    def _declare(self, new: str, value: Node | DiagnosticError) -> None:
        if isinstance(value, DiagnosticError):
            self.experiment.undefined[new] = value
        else:
            self.experiment.declare(new, value)

    def finish(self, given: Mapping[str, Node]) -> None:
        """Writes the constants and the initial values, with those in `given` in place of the model's own."""
        starts: dict[str, Node] = {}
        for each, element in self.elements.items():
            self._describe(each, element)
            if each in self.amounts:
                starts[self.names[each]] = value = given.get(each) or self.own_value(each)
                starts[self.amounts[each]] = self._amount(each, value)
            elif self.is_state(each):
                starts[self.names[each]] = given.get(each) or self.own_value(each)
            elif each not in self.assigned and not isinstance(element, libsbml.Reaction):
                self._declare(self.names[each], given.get(each) or self._own_value(each))
        self.experiment.states |= {
            state: starts[state] for state in self.experiment.states if state in starts
        }
        self.write_rates()
        self._write_initials(starts)
        self._drop_unused_stoichiometries()

    def _describe(self, identifier: str, element: Element) -> None:
        if element.getName() not in ("", identifier):
            self.experiment.comments.setdefault(self.names[identifier], element.getName())

    def _amount(self, species: str, value: Node) -> Node:
        size = self.at_start(self.size_of(species) or ONE)
        if value.op == "/" and value.args[1] == size:
            return value.args[0]
        return ZERO if value == ZERO else times(value, size)

    def _drop_unused_stoichiometries(self) -> None:
        """Most have an id that nothing reads, and stand in the equations as numbers."""
        used = self.experiment.used()
        for each, element in self.elements.items():
            if isinstance(element, libsbml.SpeciesReference) and self.names[each] not in used:
                self.experiment.parameters.pop(self.names[each], None)

    def _write_initials(self, starts: Mapping[str, Node]) -> None:
        """Each may call for more of them."""
        experiment, done = self.experiment, 0
        while done < len(self.initials):
            for varying, new in list(self.initials.items())[done:]:
                experiment.declare(new, starts.get(varying) or self.at_start(experiment.define[varying]))
                if varying in experiment.states:
                    experiment.states[varying] = name(new)
                done += 1
