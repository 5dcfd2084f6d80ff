// Debian's source lacks the `file` exporter and the `filter` processor of the official build.
// These take the settings that collector.yaml gives them, and refuse any other.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/exporter"
	"go.opentelemetry.io/collector/exporter/exporterhelper"
	"go.opentelemetry.io/collector/pdata/ptrace"
	"go.opentelemetry.io/collector/processor"
	"go.opentelemetry.io/collector/processor/processorhelper"
)

type fileConfig struct {
	Path     string `mapstructure:"path"`
	Rotation struct {
		MaxMegabytes int `mapstructure:"max_megabytes"`
		MaxBackups   int `mapstructure:"max_backups"`
	} `mapstructure:"rotation"`
}

// A line for each batch, in the Collector's own JSON. A test rotates the file by renaming it.
func (config *fileConfig) write(_ context.Context, traces ptrace.Traces) error {
	line, err := (&ptrace.JSONMarshaler{}).MarshalTraces(traces)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(config.Path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(append(line, '\n'))
	return errors.Join(err, file.Close())
}

func fileFactory() exporter.Factory {
	create := func(
		ctx context.Context, settings exporter.Settings, config component.Config,
	) (exporter.Traces, error) {
		return exporterhelper.NewTraces(ctx, settings, config, config.(*fileConfig).write)
	}
	return exporter.NewFactory(
		component.MustNewType("file"),
		func() component.Config { return &fileConfig{} },
		exporter.WithTraces(create, component.StabilityLevelAlpha),
	)
}

type filterConfig struct {
	ErrorMode string `mapstructure:"error_mode"`
	Traces    struct {
		Span []string `mapstructure:"span"`
	} `mapstructure:"traces"`
}

var nameCondition = regexp.MustCompile(`^name == "[\w.]+"$`)

func (config *filterConfig) Validate() error {
	for _, condition := range config.Traces.Span {
		if !nameCondition.MatchString(condition) {
			return fmt.Errorf("the stand-in only compares names: %s", condition)
		}
	}
	return nil
}

func (config *filterConfig) matches(span ptrace.Span) bool {
	for _, condition := range config.Traces.Span {
		if strings.Split(condition, `"`)[1] == span.Name() {
			return true
		}
	}
	return false
}

func (config *filterConfig) drop(_ context.Context, traces ptrace.Traces) (ptrace.Traces, error) {
	for _, resource := range traces.ResourceSpans().All() {
		for _, scope := range resource.ScopeSpans().All() {
			scope.Spans().RemoveIf(config.matches)
		}
	}
	if traces.SpanCount() == 0 {
		return traces, processorhelper.ErrSkipProcessingData
	}
	return traces, nil
}

func filterFactory() processor.Factory {
	create := func(
		ctx context.Context, settings processor.Settings, config component.Config, next consumer.Traces,
	) (processor.Traces, error) {
		return processorhelper.NewTraces(ctx, settings, config, next, config.(*filterConfig).drop)
	}
	return processor.NewFactory(
		component.MustNewType("filter"),
		func() component.Config { return &filterConfig{} },
		processor.WithTraces(create, component.StabilityLevelAlpha),
	)
}
