/* Makes a scene's tensors, in every layout, and the indices that go with them. */
#pragma once

#include "scene.h"

/* After the call's other arguments, on which the dtypes depend. */
void build_tensors(scene *s, input *in);
