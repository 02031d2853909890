"""Values and pure functions: nothing here touches a model or a device."""
